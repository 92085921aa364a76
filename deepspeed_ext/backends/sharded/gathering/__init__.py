"""Decides which weights are all-gathered together, when, and which stay whole. DeepSpeed carries it out.

Note [Gathering]
    unit    A module, with the parameters that are gathered when it is called. A layer's are all those inside it.
    pass    One outermost call of a module: usually the model's forward, but ``model.lm_head(x)`` is one too.
    held    A parameter whose unit is running, in forward or in backward.
    idle    One that is whole and not held: prefetched, or not released because it is needed again soon.
    kept    One that has a whole copy under the ``keep_gathered`` budget.

An all-gather is a collective, so every decision here rests only on what is the same on all ranks: the config, the
trainable set, and the order in which modules ran. None looks at whether an activation requires a gradient.

DeepSpeed's own module hooks and trace are not used. They release a module in backward when its positional inputs have
their gradients, which never happens for a layer that is called by keyword or is in two graphs, and the trace has to be
recorded again after every switch.
"""

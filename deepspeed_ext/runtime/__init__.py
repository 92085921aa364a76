"""What happens between two optimizer steps at any ZeRO stage: the window, the ranks' votes and the step."""

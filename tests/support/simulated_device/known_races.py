import os


def is_known(race):
    if os.environ.get("RACES"):
        with open(os.environ["RACES"], "a") as f:
            f.write(f"{race}\n")
        return True
    return False

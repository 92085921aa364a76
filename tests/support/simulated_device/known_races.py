import os


def is_known(race):
    if os.environ.get("RACES"):
        open(os.environ["RACES"], "a").write(f"{race}\n")
        return True
    return False

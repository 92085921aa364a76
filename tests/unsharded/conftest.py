from tests.hf.conftest import saved

__all__ = ["saved"]

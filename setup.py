from setuptools import find_packages, setup

setup(packages=find_packages(include=["deepspeed_ext*"]), package_data={"deepspeed_ext": ["py.typed"]})

from Cython.Build import cythonize
from setuptools import setup

# The Python layer checks every shape and index.
UNCHECKED = dict.fromkeys(["boundscheck", "wraparound", "initializedcheck"], False)
DIRECTIVES = UNCHECKED | {"language_level": 3, "cdivision": True, "auto_pickle": False}

setup(ext_modules=cythonize("fastabs_ext/*.pyx", compiler_directives=DIRECTIVES))

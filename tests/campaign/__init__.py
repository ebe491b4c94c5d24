"""Random programs of tensor operations and layers, held to a float64 reference.

Hypothesis builds a program (`machines.py`) of steps that each say what to call, which sites must
come out (`sites.py`) and which features (`formulas.py`). `running.py` calls the product, and
`checking.py` compares. To add an operation, write a function in one of the `*_steps.py` files.
"""

"""The two products and row reduction, made differentiable."""

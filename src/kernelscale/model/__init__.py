"""The parts of a fitted estimator. They evaluate with NumPy alone; `kernelscale.fitting` makes them.

Their arithmetic takes plain floats as well as arrays, so one estimate and a million share their code.
"""

"""The statistics of an estimate: latency = law × exp(correction), inside an interval.

Each part evaluates with NumPy alone, so that a saved estimator starts quickly. Its fit, which needs SciPy,
is in the module beside it. Read them in this order:

| Part | Evaluation | Fit |
|---|---|---|
| The law: counts times coefficients | `law` | `law_fit`; `search` finds a generic law's terms |
| The correction: a Gaussian process on the law's residuals | `gp` | `gp_likelihood`, `gp_fit` |
| One kernel: both, on the curves of `layout` and `support` | `kernel` | `kernel_fit` |
| The interval: conformal, and wider far from the data | `intervals` | `intervals_fit` |
| The other laws that a generic kernel's interval allows for | `rivals` | `search` |

`table` holds them all for one table, and finds the kernel that a shape's labels name. The arithmetic takes
plain floats as well as arrays, so one estimate and a million share their code.
"""

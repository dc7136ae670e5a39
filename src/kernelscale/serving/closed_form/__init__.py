"""The scheduler in closed form: mean TTFT and TPOT from step times, for many candidates at once."""

import os

import torch
from hypothesis import HealthCheck, Phase, settings

torch.set_num_threads(1)
shared = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=60, derandomize=True, phases=[Phase.generate], **shared)
settings.register_profile("thorough", max_examples=1500, **shared)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

"""One file for each method. An algorithm is only its scores and a few flags; ``plan`` does the rest."""

# ruff: noqa: F401
from .acdc import ACDC, is_acdc_dense_step
from .algorithm import Algorithm
from .gmp import GMP
from .granet import GRANET
from .movement import MOVEMENT, movement_score, track_movement
from .rigl import RIGL
from .scores import Score, ScoreInput, ScoreTraits, gradient_score, magnitude_score, random_score
from .set import SET
from .ste import STE

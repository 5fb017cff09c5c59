"""GRPO for flow-matching models: the names that a notebook needs. docs/extending.md has an example."""

from backbones.base import Condition, FlowModel
from gaussian_head import GaussianHead
from plumbing.options import Options
from sde import SDE
from train import fine_tune

__all__ = ["SDE", "Condition", "FlowModel", "GaussianHead", "Options", "fine_tune"]

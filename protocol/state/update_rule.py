"""The update rule that a spec and its model call for."""

from transformers import PretrainedConfig

from protocol.spec import RunSpec
from protocol.training.model.causal_lm import shapes
from protocol.training.model.custom import STATISTICS
from protocol.update.layout import Layout
from protocol.update.rule import UpdateRule
from protocol.update.statistics import RuleWithStatistics


def update_rule(spec: RunSpec, config: PretrainedConfig) -> UpdateRule:
    if STATISTICS in (flat := shapes(config)):
        return RuleWithStatistics(spec.update, flat)
    return UpdateRule(spec.update, Layout(flat, spec.update.parts))

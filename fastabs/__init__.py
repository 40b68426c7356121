"""Find the few dimensions that a reinforcement-learning problem needs, at compiled speed."""

from typing import TYPE_CHECKING

from fastabs.base.lazy import lazy_exports

if TYPE_CHECKING:
    from fastabs.base.errors import DivergenceError as DivergenceError
    from fastabs.base.errors import InputError as InputError
    from fastabs.base.progress import show_progress as show_progress
    from fastabs.goals.evaluation import compare_policies as compare_policies
    from fastabs.goals.evaluation import evaluate as evaluate
    from fastabs.goals.lga import LGA as LGA
    from fastabs.goals.polynomial import PolynomialFeatures as PolynomialFeatures
    from fastabs.goals.quadratic import QuadraticForm as QuadraticForm
    from fastabs.goals.rolling import evaluate_rolling as evaluate_rolling
    from fastabs.loading import load as load
    from fastabs.logs.log import ClickLog as ClickLog
    from fastabs.logs.reading import read_clicks as read_clicks
    from fastabs.logs.reading import scan_clicks as scan_clicks
    from fastabs.logs.scan import ClickScan as ClickScan
    from fastabs.logs.scan import SkippedLinesWarning as SkippedLinesWarning
    from fastabs.logs.summary import summarize as summarize
    from fastabs.logs.synthetic import SyntheticClicks as SyntheticClicks
    from fastabs.logs.tables.parquet import write_parquet as write_parquet
    from fastabs.skills.abstraction import Abstraction as Abstraction
    from fastabs.skills.abstraction import Angles as Angles
    from fastabs.skills.basis import FourierBasis as FourierBasis
    from fastabs.skills.basis import SwitchedBasis as SwitchedBasis
    from fastabs.skills.discovery import OptionDiscovery as OptionDiscovery
    from fastabs.skills.environment import CompiledEnv as CompiledEnv
    from fastabs.skills.option_agent import OptionAgent as OptionAgent
    from fastabs.skills.options import Condition as Condition
    from fastabs.skills.options import Option as Option
    from fastabs.skills.playing import History as History
    from fastabs.skills.playing import Trajectory as Trajectory
    from fastabs.skills.rollouts import rollouts as rollouts
    from fastabs.skills.sarsa import SarsaLambda as SarsaLambda
    from fastabs.skills.selection.result import Selection as Selection
    from fastabs.skills.selection.selector import AbstractionSelector as AbstractionSelector
    from fastabs.skills.suites import run_suite as run_suite
    from fastabs.skills.value import ValueFunction as ValueFunction
    from fastabs.skills.vector import CompiledVectorEnv as CompiledVectorEnv
else:
    __getattr__, __dir__, __all__ = lazy_exports(__name__)

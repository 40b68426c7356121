"""The disk cache never serves stale code, and never holds a user's."""

import subprocess
import sys

import pytest

USERS_MODULE = """
from numba import njit
from rewards import reward

@njit(cache=True)
def reset(state, random):
    state[0] = 0.5

@njit(cache=True)
def step(state, action, random):
    return reward(), True
"""
LEARN = """
from fastabs import CompiledEnv, FourierBasis, SarsaLambda
from user_env import reset, step
print(SarsaLambda(FourierBasis(0, 1), 1).learn(CompiledEnv(reset, step, 0, 1, 1), 1).returns[0])
"""
ANOTHER_PROGRAM = """
from numba.core import event
from fastabs import FourierBasis, SarsaLambda
from fastabs.envs import MountainCar
with event.install_recorder("numba:compile") as compilations:
    history = SarsaLambda(FourierBasis([-2, -1], 1, {order}), 3).learn(MountainCar(max_episode_steps=3), 1)
print(history.returns[0], len(compilations.buffer))
"""
KERNEL = """
from fastabs._numba.decorators import kernel
from package.callee import value

@kernel
def get_value():
    return value()
"""
CALL_KERNEL = "from package.caller import get_value; print(get_value(), sum(get_value.stats.cache_hits.values()))"


@pytest.fixture
def python(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)

    def run_program(program):
        process = subprocess.run([sys.executable, "-B", "-c", program], cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout.split()

    return run_program


def test_editing_or_deleting_a_users_functions(python, tmp_path):
    python(ANOTHER_PROGRAM.format(order=2))
    (tmp_path / "user_env.py").write_text(USERS_MODULE)
    for reward in ("1.0", "2.0"):
        (tmp_path / "rewards.py").write_text(f"import numba\nreward = numba.njit(lambda: {reward})")
        assert python(LEARN) == [reward]
    for module in tmp_path.glob("*.py"):
        module.unlink()
    # Nor does a new order compile anything.
    assert python(ANOTHER_PROGRAM.format(order=11)) == ["-3.0", "0"]


def write_kernel(directory, value):
    (directory / "package").mkdir(exist_ok=True)
    (directory / "package" / "__init__.py").touch()
    (directory / "package" / "caller.py").write_text(KERNEL)
    (directory / "package" / "callee.py").write_text(
        f"from fastabs._numba.decorators import helper\nvalue = helper(lambda: {value})"
    )


def test_editing_a_callee_in_another_file(python, tmp_path):
    write_kernel(tmp_path, 1)
    assert [python(CALL_KERNEL), python(CALL_KERNEL)] == [["1", "0"], ["1", "1"]]
    write_kernel(tmp_path, 2)
    assert python(CALL_KERNEL) == ["2", "0"]


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:2000] + bytes(500) + data[2500:]],
)
def test_corrupt_cache_is_rebuilt(corrupt, python, tmp_path):
    write_kernel(tmp_path, 1)
    python(CALL_KERNEL)
    (build,) = (tmp_path / "package" / "__pycache__").iterdir()
    build.write_bytes(corrupt(build.read_bytes()))
    assert [python(CALL_KERNEL), python(CALL_KERNEL)] == [["1", "0"], ["1", "1"]]


def test_without_any_writable_directory(python, tmp_path, monkeypatch):
    write_kernel(tmp_path, 1)
    (tmp_path / "package" / "__pycache__").touch()  # A file at this path blocks even root.
    for variable in ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "package" / "__pycache__"))
    assert [python(CALL_KERNEL), python(CALL_KERNEL)] == [["1", "0"], ["1", "0"]]


def test_a_cached_kernel_loads_without_numbas_compiler(python, tmp_path):
    write_kernel(tmp_path, 1)
    program = f"{CALL_KERNEL}; import sys; print('numba.np.arraymath' in sys.modules)"
    assert [python(program), python(program)] == [["1", "0", "True"], ["1", "1", "False"]]

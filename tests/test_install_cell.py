"""The notebooks' first cell keeps the JAX that is there, and knows whether jaxml is installed."""

import json
import types
from pathlib import Path
from unittest import mock

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
over_notebooks = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def pip_commands(path, source, **versions):
    """Run the cell where just these packages are installed, and where `jaxml` can be imported, as a folder can."""
    cell = "".join(json.loads(path.read_text(encoding="utf-8"))["cells"][1]["source"])

    def distributions(name):
        return [types.SimpleNamespace(version=versions[name])] if name in versions else []

    with (
        mock.patch("subprocess.run") as run,
        mock.patch("importlib.metadata.distributions", distributions),
        mock.patch("jaxml.cache_compilations"),
        mock.patch.dict("os.environ"),
    ):
        exec(cell.replace('SOURCE = ""', f"SOURCE = {source!r}"), {})
    return [call.args[0] for call in run.call_args_list if "pip" in call.args[0]]


@over_notebooks
def test_every_install_names_the_jax_that_is_there(path):
    commands = pip_commands(path, ".", jax="0.10.2", jaxlib="0.10.1")
    assert commands and all({"jax==0.10.2", "jaxlib==0.10.1"} <= set(command) for command in commands)
    assert not any("==" in word for word in pip_commands(path, ".")[0])


@over_notebooks
def test_a_jax_that_is_too_old_is_named(path):
    with pytest.raises(RuntimeError, match=r"this is 0\.7\.1"):
        pip_commands(path, ".", jax="0.7.1")


@over_notebooks
def test_a_folder_does_not_pass_for_the_installed_package(path):
    with pytest.raises(RuntimeError, match="Set SOURCE"):
        pip_commands(path, "", jax="0.7.2")

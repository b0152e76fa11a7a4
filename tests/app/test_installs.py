"""Installs the package outside the checkout, and runs it beside an unrelated `app.py`."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from zipfile import ZipFile

import pytest

ROOT = Path(__file__).parents[2]
SOURCE_PACKAGES = ("app", "coterie", "migrations", "workers")
PROJECT_FILES = ("pyproject.toml", "README.md", ".gitignore")


@pytest.fixture
def source_directory(tmp_path):
    """A copy of the files that the package is built from."""
    directory = tmp_path / "source"
    for name in SOURCE_PACKAGES:
        shutil.copytree(ROOT / name, directory / name)
    for name in PROJECT_FILES:
        shutil.copy(ROOT / name, directory)
    return directory


def run_program(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def build_wheel(source_directory):
    run_program(sys.executable, "-m", "build", "--wheel", "--no-isolation", source_directory)
    return next(source_directory.glob("dist/*.whl"))


def create_git_repository(source_directory):
    """Return the repository's URL for pip."""
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run_program("git", *arguments, cwd=source_directory)
    return f"git+{source_directory.as_uri()}"


def test_the_wheel_has_the_migrations_inside_the_coterie_package(source_directory):
    with ZipFile(build_wheel(source_directory)) as wheel:
        paths = set(wheel.namelist())
    expected_paths = {
        f"coterie/db/{path.relative_to(ROOT).as_posix()}"
        for path in ROOT.glob("migrations/**/*.py")
    }
    assert "coterie/db/migrations/env.py" in expected_paths
    assert expected_paths <= paths
    top_level_names = {path.partition("/")[0] for path in paths if ".dist-info/" not in path}
    assert top_level_names == {"app", "coterie", "workers"}


@pytest.mark.parametrize(
    "create_package", [build_wheel, pytest.param(create_git_repository, marks=pytest.mark.slow)]
)
def test_an_installed_package_imports_builds_and_serves(
    create_package, source_directory, tmp_path, create_installation, shop, monkeypatch
):
    venv_directory = tmp_path / "venv"
    venv.create(venv_directory, symlinks=True)
    # The new environment reuses this one's dependencies. Python ignores the .pth files in a
    # directory that a .pth file names, so the editable checkout is not importable from it.
    site_packages = next(venv_directory.glob("lib/*/site-packages"))
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip_install = [venv_directory / "bin/python", "-P", "-m", "pip", "install"]
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    run_program(*pip_install, *options, create_package(source_directory))
    shutil.rmtree(source_directory)

    monkeypatch.setattr("tests.installation.CLI_PATH", str(venv_directory / "bin/coterie"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    installation = create_installation()
    (installation.directory / "app.py").write_text("raise SystemExit('the wrong app')")
    shop.events.write_csv(installation.directory / "events.csv")
    installation.run_command("import", "events.csv")
    assert "240 users" in installation.run_command("build")
    client = installation.start_server("--workers", 2)
    assert len(client.get("/v1/users/u000001/similar").json()["users"]) == 10
    assert [client.get(path).status_code for path in ("/", "/docs")] == [200, 200]

import pytest

import earwitness as ew
from earwitness.model.recipe import recipe_names
from earwitness.runtime.errors import RecipeError


def test_baseline_has_kaldis_sizes():
    recipe = ew.load_recipe("baseline")
    sizes = recipe.features.size, recipe.ubm.components, recipe.extractor.rank, recipe.extractor.iterations
    assert sizes == (60, 512, 200, 5)


@pytest.mark.parametrize("name", recipe_names())
def test_a_recipe_survives_being_written(tmp_path, name):
    (tmp_path / "recipe.toml").write_text(ew.load_recipe(name).toml())
    assert ew.load_recipe(tmp_path / "recipe.toml") == ew.load_recipe(name)


def test_a_file_changes_its_base_and_settings_change_the_file(tmp_path):
    (tmp_path / "recipe.toml").write_text('\ufeffbase = "baseline"\n[ubm]\ncomponents = 8\niterations = 3\n', "utf-8")
    recipe = ew.load_recipe(tmp_path / "recipe.toml", {"ubm.iterations": "4", "backend.wccn": "true"})
    assert recipe == ew.load_recipe("baseline", {"ubm": {"components": 8, "iterations": 4}, "backend.wccn": True})
    (tmp_path / "seed.toml").write_text("seed = 1")
    assert ew.load_recipe(tmp_path / "seed.toml") == ew.load_recipe("default", {"seed": 1})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"ubm.component": 4}, r"did you mean ubm\.components"),
        ({"rank": 4}, r"did you mean extractor\.rank"),
        ({"ubm.components": 0}, r"ubm\.components = 0: .*greater than or equal to 1"),
        ({"ubm.components": "many"}, "valid integer"),
        ({"ubm.covariance": "round"}, "'diagonal' or 'full'"),
        ({"features.sample_rate": 8000}, "half of sample_rate"),
        ({"features.filters": 200}, "too narrow"),
        ({"ubm.components": 16384, "extractor.rank": 2000}, "must be at most"),
    ],
)
def test_bad_settings_are_explained(settings, cause):
    with pytest.raises(RecipeError, match=cause):
        ew.load_recipe("baseline", settings)


def test_bad_files_are_named(tmp_path):
    with pytest.raises(RecipeError, match="neither a file nor one of baseline, callable, countermeasure, default"):
        ew.load_recipe("best")
    (tmp_path / "recipe.toml").write_text("[ubm\n")
    with pytest.raises(RecipeError, match=r"recipe\.toml.*line 1"):
        ew.load_recipe(tmp_path / "recipe.toml")

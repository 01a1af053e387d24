"""A config that has been checked against its recipe's keys. The core passes this around."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from jtrain.config.recipe_keys import recipe_schema
from jtrain.contract.registry import find_recipe
from jtrain.data.rules import Rules
from jtrain.schema.core import Config
from jtrain.schema.keys import Key, Role, build_section, nest
from jtrain.storage.checkpoints.ranking import Criterion

if TYPE_CHECKING:
    from jtrain.contract.recipe import Assets, Recipe


@dataclasses.dataclass(frozen=True)
class ResolvedConfig:
    """A recipe's keys, and a value for each, under dotted names."""

    keys: Mapping[str, Key]
    values: Mapping[str, Any]

    @functools.cached_property
    def recipe_class(self) -> "type[Recipe]":
        """The recipe's class. Importing it imports JAX, which takes longer than all the checks on a config."""
        return find_recipe(self.values["recipe"])

    @functools.cached_property
    def settings(self) -> Config:
        """The keys of the recipe's schema, typed, and checked against each other."""
        settings = build_section(recipe_schema(self.values["recipe"]), self.values)
        settings.check()
        return settings

    @property
    def training_paths(self) -> list[str]:
        """The paths of all training data that the config names. The list is empty for a run on demo data."""
        return _paths_in(list(self.with_role(Role.TRAINING_DATA).values()))

    @property
    def warm_starts(self) -> dict[str, str]:
        """The keys that name something to start from, with their values. Later ones take precedence."""
        return {name: self.values[name] for name in ("init_from", *self.recipe_class.start_keys) if self.values[name]}

    def criterion(self, section: str, recipe: "Recipe") -> Criterion:
        """Return the metric that `checkpoint`, `plateau` or `early_stopping` names, with its direction."""
        return Criterion.of(section, self.settings.watched_metrics[section], recipe.metrics)

    def with_role(self, role: Role) -> dict[str, Any]:
        """Return the values of the keys that have this role, by name."""
        return {name: value for name, value in self.values.items() if role in self.keys[name].role}

    def to_config_dict(self) -> ConfigDict:
        """Return the form that users see. It takes any type of value, since `get_config` checks them again."""
        return ConfigDict(nest(copy.deepcopy(dict(self.values))), type_safe=False).lock()

    def for_saving(self) -> dict[str, Any]:
        """Return the nested values that config.json holds."""
        left_out = self.with_role(Role.NOT_SAVED)
        return nest({x: self.values[x] for x in self.values if x not in left_out})

    def create_recipe(
        self, assets: "Assets | None" = None, inherited: "Assets | None" = None, rules: Rules | None = None
    ) -> "Recipe":
        """Instantiate the recipe. `assets` are a saved run's, and `inherited` are those of a warm start."""
        recipe = self.recipe_class(self.to_config_dict(), assets, inherited)
        recipe.settings = self.settings
        recipe.per_device = recipe.is_per_device(self.settings)
        recipe.run_rules = rules or Rules()
        return recipe


def _paths_in(value: Any) -> list[str]:
    """Lists may be nested, and hold weights beside their paths."""
    if isinstance(value, list):
        return [path for item in value for path in _paths_in(item)]
    return [value] if value and isinstance(value, str) else []

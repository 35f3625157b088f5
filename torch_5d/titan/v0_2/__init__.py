"""torchtitan 0.2.2: TOML recipes, and train specs that shadow its own."""

from dataclasses import dataclass, field

from torch_5d.titan.settings import Settings
from torch_5d.titan.v0_2 import specs


@dataclass
class JobConfig:
    """What `job.custom_config_module` adds to torchtitan's."""

    torch_5d: Settings = field(default_factory=Settings)


specs.register()

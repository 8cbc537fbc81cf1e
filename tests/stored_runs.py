"""The runs in tests/stored/2e2c057. That release stopped each in its second rollout, and also ran each unbroken."""

from datasets import Dataset

from tests.tiny import make_ppo_trainer, make_trainer, tiny_model, tiny_tokenizer
from tests.worlds import Corridor, corridor_tasks
from trl_agents import ShadowConfig, ShadowTrainer, TimeStep

SCHEDULE = dict(max_rollouts=3, updates_per_rollout=2, lr_scheduler_type="constant", save_strategy="steps")


class PayingCorridor(Corridor):
    """Its returns differ by more than 1, so the entropy controller's limit grows."""

    def step(self, action):
        after = super().step(action)
        return TimeStep(**vars(after) | {"reward": 10 * after.reward})


def stock(item: str) -> int:
    """Count an item.

    Args:
        item: Its name.
    """
    return 40


def has_an_even_reply(episodes):
    return [float(sum(episode.steps[0].decision.completion.encode()) % 2 == 0) for episode in episodes]


def with_chosen_defaults(folder, **settings):
    quiet = dict(disable_tqdm=True, use_cpu=True, eval_strategy="steps", eval_steps=2)
    config = ShadowConfig(str(folder), max_episode_steps=3, tasks_per_rollout=1, **SCHEDULE | quiet | settings)
    return ShadowTrainer(
        tiny_model(num_hidden_layers=1),
        config,
        corridor_tasks(),
        corridor_tasks((2, 1)),
        environment_factory=PayingCorridor,
        processing_class=tiny_tokenizer(),
    )


def with_tools(folder, **settings):
    parts = dict(
        environment_factory=None,
        tools=[stock],
        reward_funcs=has_an_even_reply,
        train_dataset=Dataset.from_dict({"prompt": ["How many nails?", "How many screws?"]}),
        eval_dataset=None,
    )
    own = dict(action_mode="tool", max_completion_length=4, success_reward=1.0)
    return make_trainer(folder, parts, layers=1, **SCHEDULE | own | settings)


def with_ppo(folder, **settings):
    return make_ppo_trainer(folder, layers=1, **SCHEDULE | settings)


RUNS = {"defaults": with_chosen_defaults, "tools": with_tools, "ppo": with_ppo}

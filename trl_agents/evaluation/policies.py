"""What can be evaluated: a model, an endpoint, the random policy and the expert, behind one interface."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from trl_agents._utils.checks import check_choice
from trl_agents._utils.hashing import checksum, concealed
from trl_agents._utils.references import name_of
from trl_agents.episodes import Episode
from trl_agents.evaluation.prompting import PROMPTINGS, parts_of, reflection_prompt
from trl_agents.policy.backends.endpoint import Endpoint
from trl_agents.policy.origin import Origin
from trl_agents.policy.parsing import ActionParser, parse_action
from trl_agents.policy.prompts import PROMPT_STYLES, PromptBuilder
from trl_agents.policy.protocol import Policy, random_policy
from trl_agents.policy.served import decide_by_endpoint
from trl_agents.policy.settings import (
    CUSTOM_PARTS,
    DEFAULT_SEED,
    ActingSettings,
    check_vllm_mode,
)

if TYPE_CHECKING:
    from trl_agents.agent import Agent

SCRIPTED = {"random": random_policy, "expert": None}
_WEIGHTS_SAMPLED_PER_TENSOR = 4096
_VLLM_SETTINGS = ("use_vllm", "vllm_gpu_memory_utilization")
_TEMPLATE_SETTINGS = ("chat_template_kwargs", "reasoning_markers", "answer_prefix", "end_of_turn", "template_date")
# Some evaluations from version 0.1.0 lack these settings, and can be resumed if the settings have their defaults.
_ADDED_LATER = ("history", "stop_strings", "top_p", "top_k", "retry_malformed", *_TEMPLATE_SETTINGS[1:])
_LOADING_SETTINGS = ("model_init_kwargs", *_VLLM_SETTINGS)

Acting = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class EvaluatedPolicy:
    """A policy with its settings, ready to be evaluated.

    Attributes:
        facts: The values that identify the policy in the saved setup.
        acting: Returns a context that yields the policy, or None for the environment's expert.
        reflecting: Returns a context that yields the policy which writes Reflexion's notes.
        code: Its prompt builder and its parser, by the names of those arguments.
        checksums: Hashes of further values that identify the policy.
        folder: Where a model's files would be, if they are on this machine.
        trained_tasks: The `task_key` of each task that a model is known to have trained on.
        trained_with: The settings that are saved with a trained model.
        trained_steps: The number of optimizer steps that the model was trained for.
    """

    facts: Mapping[str, Any]
    settings: ActingSettings
    acting: Acting
    reflecting: Acting = field(default=nullcontext)
    seed: int = DEFAULT_SEED
    is_expert: bool = False
    code: Mapping[str, object] = field(default_factory=dict)
    checksums: Mapping[str, str] = field(default_factory=dict)
    folder: Path | None = None
    trained_tasks: frozenset[str] = field(default=frozenset(), repr=False)
    trained_with: Mapping[str, Any] = field(default_factory=dict, repr=False)
    trained_steps: int = 0


def policy_to_evaluate(
    policy: "str | Path | Agent | Endpoint",
    prompting: str,
    given: Mapping[str, Any],
    limits: Mapping[str, Any],
    batch_size: int,
) -> EvaluatedPolicy:
    """Prepare a policy. The `given` settings override the model's saved ones, which override the suite's `limits`."""
    check_choice("prompting", prompting, PROMPTINGS)
    given = {name: value for name, value in given.items() if value is not None}
    known = [*(setting.name for setting in fields(ActingSettings)), *CUSTOM_PARTS, *_LOADING_SETTINGS]
    unknown = given.keys() - known
    if unknown:
        raise ValueError(f"There is no setting `{min(unknown)}`. The settings are: {', '.join(known)}.")
    settings = ActingSettings().updated(limits).updated(given)
    if prompting != "default":
        _refuse(given, (*CUSTOM_PARTS, "prompt_style", "history"), f'`prompting="{prompting}"`, which brings its own')
    if (prompting != "default" or isinstance(policy, Endpoint)) and given.get("action_mode") == "choose":
        raise ValueError('`action_mode` is "choose", but endpoints and the prompting baselines write their actions.')

    if prompting != "default" and given.get("action_mode") == "tool":
        raise ValueError('`action_mode` is "tool", but the prompting baselines write their actions in tags.')

    if isinstance(policy, str) and policy in SCRIPTED:
        if prompting != "default":
            raise ValueError(f'`prompting` is "{prompting}", but the {policy} policy reads no prompt.')
        _refuse(given, given.keys() - {"max_episode_steps"}, f"the {policy} policy")
        facts = {"policy": policy, "max_episode_steps": settings.max_episode_steps}
        return EvaluatedPolicy(facts, settings, partial(nullcontext, SCRIPTED[policy]), is_expert=policy == "expert")
    if isinstance(policy, Endpoint):
        return _served(policy, prompting, given, settings)
    return _local(policy, prompting, given, limits, batch_size)


def check_expert(episodes: Sequence[Episode]) -> None:
    if not any(step.expert_action for episode in episodes for step in episode.steps):
        raise ValueError("The environment has no expert: none of its time steps had an `expert_action`.")


def _served(endpoint: Endpoint, prompting: str, given: Mapping[str, Any], settings: ActingSettings) -> EvaluatedPolicy:
    _refuse(given, ("max_prompt_length", *_TEMPLATE_SETTINGS, *_LOADING_SETTINGS), "an endpoint")
    settings, builder, parser = _prompted(
        prompting, given, settings, PROMPT_STYLES[settings.prompt_style], parse_action
    )

    ask = partial(decide_by_endpoint, endpoint, settings, parser)
    address = urlsplit(endpoint.base_url)
    facts = {
        "policy": endpoint.model,
        # A server can come back on another port, and a password in its address can change.
        "endpoint": concealed(address.hostname),
        "request_options": concealed(endpoint.request_options),
        **_prompt_facts(prompting, settings, builder, parser),
        "max_prompt_length": None,
    }
    acting = partial(nullcontext, partial(ask, builder))
    reflecting = partial(nullcontext, partial(ask, reflection_prompt))
    code = {"prompt_builder": builder, "action_parser": parser}
    checksums = {"base_url": checksum([address.path.rstrip("/")])}
    return EvaluatedPolicy(facts, settings, acting, reflecting, code=code, checksums=checksums)


def _local(
    model: "str | Path | Agent", prompting: str, given: Mapping[str, Any], limits: Mapping[str, Any], batch_size: int
) -> EvaluatedPolicy:
    from trl_agents.agent import Agent
    from trl_agents.policy.modes import make_mode

    if isinstance(model, Agent):
        _refuse(given, _LOADING_SETTINGS, "an Agent, which is loaded already")
        agent = model
        name = model.model.name_or_path
        path, options = model.loaded_from or (name, {})
        origin = Origin.of(model.model, options)
    elif isinstance(model, str | Path):
        options = given.get("model_init_kwargs") or {}
        name = str(model)
        path = name
        own = [given.get(part) for part in CUSTOM_PARTS] if prompting == "default" else parts_of(prompting)
        origin = Origin.of(name, options)
        unsaved: Mapping[str, Any] = {} if origin.agent_file else limits
        if not origin.agent_file and given.get("action_mode"):
            unsaved = {**unsaved, "action_mode": given["action_mode"]}
        parts: dict[str, Any] = dict(zip(CUSTOM_PARTS, own, strict=True))
        vllm = {option: given[option] for option in _VLLM_SETTINGS if option in given}
        if not given.get("use_vllm"):
            _refuse(given, _VLLM_SETTINGS[1:], "a model without `use_vllm`")
        agent = Agent.from_pretrained(model, model_init_kwargs=options, **parts, **unsaved, **vllm)
    else:
        raise TypeError(
            f'`policy` is a {type(model).__name__}. Pass a name, a path, an Agent, an Endpoint, "random" or "expert".'
        )

    own_mode = agent.mode
    settings, builder, parser = _prompted(
        prompting, given, agent.settings.updated(given), own_mode.prompter.builder, own_mode.parser
    )

    if agent.use_vllm:
        check_vllm_mode(settings.action_mode)

    def acting_with(builder: PromptBuilder) -> Callable[[], AbstractContextManager[Policy]]:
        mode = make_mode(agent.processing_class, own_mode.chat.stop_ids, settings, builder, parser)
        return partial(agent.acting, mode, batch_size)

    saved = origin.agent_file
    facts = {
        "policy": name,
        "weights": _weights_checksum(agent.model),
        "trained_in": saved.get("run", {}).get("environment"),
        "trained_with_reward_funcs": list(saved.get("settings", {}).get("reward_funcs") or ()),
        "use_vllm": agent.use_vllm or None,
        "dtype": str(agent.model.dtype).removeprefix("torch."),
        **_prompt_facts(prompting, settings, builder, parser),
    }
    return EvaluatedPolicy(
        facts,
        settings,
        acting=acting_with(builder),
        reflecting=acting_with(reflection_prompt),
        seed=agent.seed,
        code={"prompt_builder": builder, "action_parser": parser},
        folder=Path(path, options.get("subfolder") or "") if path else None,
        trained_tasks=origin.trained_tasks,
        trained_with=saved.get("settings", {}),
        trained_steps=saved.get("steps", 0),
    )


def _prompted(
    prompting: str, given: Mapping[str, Any], settings: ActingSettings, builder: PromptBuilder, parser: ActionParser
) -> tuple[ActingSettings, PromptBuilder, ActionParser]:
    if prompting == "default":
        builder = PROMPT_STYLES[given["prompt_style"]] if "prompt_style" in given else builder
        return settings, given.get("prompt_builder", builder), given.get("action_parser", parser)
    # ReAct reads the whole episode, as far as it fits.
    history = settings.history_length if prompting == "plain" else settings.max_episode_steps
    settings = replace(settings, action_mode="generate", history="window")
    settings = replace(settings, history_length=given.get("history_length", history))
    return settings, *parts_of(prompting)


def _prompt_facts(
    prompting: str, settings: ActingSettings, builder: PromptBuilder, parser: ActionParser
) -> dict[str, Any]:
    names = dict(zip(CUSTOM_PARTS, map(name_of, (builder, parser)), strict=True))
    # The builder's name says which style it is.
    facts = {name: value for name, value in vars(settings).items() if name != "prompt_style"}
    facts |= {name: None for name in _ADDED_LATER if facts[name] == getattr(ActingSettings, name)}
    return {"prompting": prompting, **facts, **names}


def _weights_checksum(model: Any) -> str:
    """Hash a strided sample of each tensor. Any training changes it, and hashing all weights could take minutes."""
    tensors = (parameter.detach().flatten() for parameter in model.parameters())
    samples = (tensor[:: len(tensor) // _WEIGHTS_SAMPLED_PER_TENSOR + 1] for tensor in tensors if not tensor.is_meta)
    return checksum(sample.float().cpu().numpy().tobytes() for sample in samples)


def _refuse(given: Mapping[str, Any], names: Any, what: str) -> None:
    useless = given.keys() & names
    if useless:
        raise ValueError(f"`{min(useless)}` is set, but has no effect on {what}.")

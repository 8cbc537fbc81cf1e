"""A key among the arguments of a factory, an adapter or a tool is in no prompt, result or error."""

import functools
from dataclasses import dataclass
from typing import Literal

import pytest

from tests.envs.test_async import play, results
from trl_agents.cli import main
from trl_agents.envs import ToolAdapter, check_environment
from trl_agents.envs.error_texts import without_credentials

KEY = "sk-MADE-UP"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"to ws://me:{KEY}@127.0.0.1:9/ws: refused", "to ws://***@127.0.0.1:9/ws: refused"),
        (f"http://me:a@b/{KEY}@127.0.0.1", "http://***@127.0.0.1"),
        (f"http://{KEY}@127.0.0.1/a", "http://***@127.0.0.1/a"),
        (f"url 'http://127.0.0.1/a?q=1&key={KEY}'", "url 'http://127.0.0.1/a?q=***&key=***'"),
        ("Is a=1? See http://127.0.0.1/@me or me@home.", "Is a=1? See http://127.0.0.1/@me or me@home."),
    ],
)
def test_an_address_loses_its_credentials(text, shown):
    assert without_credentials(text) == shown


def test_a_prompt_shows_no_bound_argument_and_no_default_that_could_be_a_key():
    def search(query: str, api_key: str, token: str = KEY, count: int = 3, way: Literal["up", "down"] = "up"):
        return api_key == token == KEY

    (episode,) = play([functools.partial(search, api_key=KEY)], ["search('tea')"]).episodes
    assert episode.steps[0].next_observation == "True"
    assert KEY not in repr(episode)
    assert "count: int = 3" in episode.rules
    assert "= 'up'" in episode.rules


def test_a_tools_error_reaches_the_model_without_the_key_in_its_address():
    def fetch():
        raise OSError(f"401 for http://127.0.0.1/a?key={KEY}")

    assert results(play([fetch], ["fetch()"])) == ["Error: 401 for http://127.0.0.1/a?key=***"]


@dataclass
class Client:
    api_key: str


def connect(address):
    raise ConnectionError(f"Failed to connect to {address}")


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (lambda: Client(KEY), "returned a Client, which lacks `reset`"),
        (lambda: [Client(KEY)], "The tools include a Client"),
        (lambda: ToolAdapter(Client(KEY)), "Client has no `reset`"),
        (lambda: Client("sk-MADE-UP", wrong=1), "unexpected keyword argument 'wrong'"),
        (functools.partial(connect, f"http://me:{KEY}@127.0.0.1:9"), "Failed to connect to http://***@127.0.0.1:9"),
    ],
)
def test_a_failing_factory_is_reported_without_its_arguments(factory, cause):
    report = str(check_environment(factory))
    assert cause in report
    assert KEY not in report


def test_a_mistyped_option_is_not_repeated():
    with pytest.raises(SystemExit, match="NAME=VALUE") as error:
        main(["play", "babyai", "--option", f"api_key:{KEY}"])
    assert KEY not in str(error.value)

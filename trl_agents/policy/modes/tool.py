"""The "tool" mode: the model calls tools as its chat template has it, and a reply without a call is its answer."""

from collections.abc import Callable, Sequence

from trl_agents._utils.tool_calls import answer_action
from trl_agents.episodes import Decision, Query, Response, Situation, TimeStep, TokenIds, Tools, Turn
from trl_agents.policy.conversation import reply_message, tool_decision, with_matched_calls
from trl_agents.policy.modes.generate import GenerateMode
from trl_agents.policy.parsing import split_thoughts
from trl_agents.policy.prompts import Prompt


class ToolMode(GenerateMode):
    """Acts by tool calls. Actions are built from parsed arguments, so spacing and key order do not matter."""

    closing_tags = ()

    def has_acted(self) -> Callable[[Sequence[int]], bool]:
        """Return a test that is always false: another call may follow, so only the model ends its turn."""
        return lambda _: False

    def read(self, situation: Situation, prompt: Prompt, tokens: TokenIds, cut_off: bool) -> Decision:
        """Parse a reply into tool calls or an answer. A truncated reply or a broken call gives neither.

        Without tools there is nothing to try again, so any reply is the answer, as in GRPOTrainer.
        """
        chat = self.chat
        nothing = Decision("", well_formed=False)
        if not situation.tools:
            reply = chat.decode_reply(tokens)
            answer = split_thoughts(chat.with_think_tags(reply))[1].strip()
            answer = answer.removeprefix(chat.reasoning.answer_prefix.strip()).strip()
            message = {"role": "assistant", "content": reply}
            return Decision(answer_action(answer), message=message)
        if cut_off:
            return nothing
        # After a tool's result, some templates go on with the model's turn, and open no new thought.
        opening = chat.reasoning.opening if prompt.text.endswith(chat.reasoning.opening) else ""
        reply = chat.decode_reply(tokens, with_ending=bool(chat.tools.stop))
        try:
            calls, text, thought = chat.tools.read(reply, opening, situation.tools)
        except ValueError:
            return nothing
        if not (calls or text):
            return nothing
        return tool_decision(calls, text, thought, situation.step)

    def demonstration(
        self, situation: Situation, prompt: Prompt, shown: Decision, reply_template: str
    ) -> Response | None:
        """Return the demonstrated response, or None if it has several calls and the template renders only one."""
        turn = Turn.of(TimeStep(""), shown)
        (message,) = with_matched_calls([reply_message(turn, situation.tools, situation.step)])
        reply = self.chat.encode_message(message, situation.tools)
        count = len(message.get("tool_calls", ()))
        if count > 1 and self._count_calls(reply, situation.tools) < count:
            return None
        return Response(Query(prompt.ids, (reply,)), 0, ())

    def _count_calls(self, reply: TokenIds, tools: Tools) -> int:
        chat = self.chat
        text = chat.decode_reply(reply, with_ending=bool(chat.tools.stop))
        try:
            return len(chat.tools.read(text, chat.reasoning.opening, tools)[0])
        except ValueError:
            return 0

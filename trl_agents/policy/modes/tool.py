"""The "tool" mode: the model calls tools as its chat template has it, and a reply without a call is its answer."""

from collections.abc import Callable, Sequence

from trl_agents._utils.tool_calls import action_of, answer_action
from trl_agents.episodes import Decision, Query, Response, Situation, TokenIds, Turn
from trl_agents.policy.conversation import calls_in, reply_message
from trl_agents.policy.modes.generate import GenerateMode
from trl_agents.policy.prompts import Prompt


class ToolMode(GenerateMode):
    """An action is the calls with their parsed arguments, so neither spacing nor the order of keys tells two apart."""

    closing_tags = ()

    def has_acted(self) -> Callable[[Sequence[int]], bool]:
        """Another call may follow, so only the model ends its turn."""
        return lambda _: False

    def read(self, situation: Situation, prompt: Prompt, tokens: TokenIds, cut_off: bool) -> Decision:
        """A reply that is cut off, or has a broken call, is no action and no answer either."""
        chat, nothing = self.chat, Decision("", well_formed=False)
        # After a tool's result, some templates go on with the model's turn, and open no new thought.
        opening = chat.reasoning.opening * prompt.text.endswith(chat.reasoning.opening)
        if cut_off:
            return nothing
        try:
            calls, text, thought = chat.tools.read(
                chat.decode_reply(tokens, bool(chat.tools.stop)), opening, situation.tools
            )
        except ValueError:
            return nothing
        remark = f"<think>{thought}</think>" if thought.strip() else ""
        if calls:
            return Decision(action_of(calls), remark=remark + text)
        return Decision(answer_action(text), remark=remark) if text else nothing

    def demonstration(self, situation: Situation, shown: Decision, reply_template: str) -> Response | None:
        """None for several calls at once, if the template writes only one."""
        turn = Turn("", (), False, shown.action, shown.completion, shown.remark)
        calls, prompt = calls_in(shown.action, situation.tools), self.prompter(situation)
        reply = self.chat.encode_message(reply_message(turn, calls, len(situation.turns), True), situation.tools)
        if len(calls) > 1 and len(calls_in(self.read(situation, prompt, reply, False).action, ())) < len(calls):
            return None
        return Response(Query(prompt.ids, (reply,)), 0, ())

"""The built-in schedulers that give a wrong answer a second chance."""

import re
from bisect import bisect_right
from typing import Any, ClassVar

from covey.compat.swift.runtime.multi_turn import Choice, MultiTurnScheduler
from covey.compat.swift.runtime.orms import MathAccuracy
from covey.compat.swift.runtime.protocol import RequestConfig, RolloutInferRequest, RolloutOutput

RECHECK = "That answer is wrong. Go through your work again carefully, and find the mistake."
_CONCLUSION = re.compile("</think>|<answer>")


class _SecondChance(MultiTurnScheduler):
    columns_read: ClassVar = ("solution",)

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.acc_func = settings.get("acc_function") or MathAccuracy()

    def check_finished(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> bool:
        if current_turn > 1 or super().check_finished(infer_request, response_choice, current_turn):
            return True
        return bool(self.acc_func([response_choice.message.content], [infer_request.data_dict["solution"]])[0] == 1)


class MathTipsScheduler(_SecondChance):
    tips_prompt = "Wait, I think I made a mistake,"

    def step(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> dict[str, Any]:
        text, ids = response_choice.message.content, response_choice.token_ids or []
        kept = _CONCLUSION.split(text, maxsplit=1)[0]
        # Decoding every start would take quadratic time.
        ids = ids[: bisect_right(range(1, len(ids) + 1), len(kept), key=lambda count: len(self._text(ids[:count])))]
        while ids and not kept.startswith(self._text(ids)):
            ids = ids[:-1]
        while ids and self._text(ids[:-1]) == self._text(ids):  # the end token
            ids = ids[:-1]
        hint = self.tokenizer.encode(self.tips_prompt, add_special_tokens=False)
        infer_request.messages[-1]["content"] = self._text(ids + hint)
        mask = [1] * len(ids) + [0] * len(hint)
        return {"infer_request": infer_request, "response_token_ids": ids + hint, "response_loss_mask": mask}

    def _text(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


class ThinkingModelTipsScheduler(_SecondChance):
    """Each turn is an output of its own, so each is trained under `last_round` too."""

    tips_prompt = RECHECK

    async def run(self, infer_request: RolloutInferRequest, request_config: RequestConfig, **keywords: Any) -> Any:
        outputs: list[RolloutOutput] = []
        while True:
            response = await self.infer_engine.infer_async(infer_request, request_config, **keywords)
            choice, turn = response.choices[0], len(outputs) + 1
            infer_request.messages.append({"role": "assistant", "content": choice.message.content})
            outputs.append(
                RolloutOutput(
                    response=response,
                    messages=[dict(message) for message in infer_request.messages],
                    response_token_ids=choice.token_ids,
                    rollout_infos={"num_turns": turn},
                )
            )
            if self.check_finished(infer_request, choice, turn):
                return outputs
            infer_request = self.step(infer_request, choice, turn)["infer_request"]

    def step(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> dict[str, Any]:
        infer_request.messages[-1]["content"] = response_choice.message.content.rpartition("</think>")[2].strip()
        infer_request.messages.append({"role": "user", "content": self.tips_prompt})
        return {"infer_request": infer_request}

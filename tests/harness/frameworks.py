"""Agents as their frameworks' users write them. Each asks how many nails and screws there are."""

import asyncio

COUNTS = {"nails": 40, "screws": 7}


def stock(item: str) -> int:
    """Count an item.

    Args:
        item: Its name.
    """
    return COUNTS[item]


async def with_a_handoff(base_url, api_key, question, stream=False):
    """The OpenAI Agents SDK, on the Responses API."""
    from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool

    clerk = Agent(name="Clerk", instructions="Count.", tools=[function_tool(stock)])
    triage = Agent(name="Triage", instructions="Pass it on.", handoffs=[clerk])
    config = RunConfig(model_provider=OpenAIProvider(base_url=base_url, api_key=api_key), tracing_disabled=True)
    if stream:
        result = Runner.run_streamed(triage, question, run_config=config)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(triage, question, run_config=config)
    return "40" in result.final_output


def with_parallel_branches(base_url, api_key, question):
    """LangGraph runs two ReAct agents at once, and then sums up."""
    from typing import TypedDict

    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, StateGraph

    model = ChatOpenAI(model="policy", base_url=base_url, api_key=api_key, temperature=0, streaming=True)
    counter = create_agent(model, [stock])

    def counting(item):
        return lambda _: {item: counter.invoke({"messages": f"Count the {item}."})["messages"][-1].content}

    graph = StateGraph(TypedDict("State", {"nails": str, "screws": str, "answer": str}, total=False))
    for item in COUNTS:
        graph.add_node(item, counting(item)).add_edge(START, item)
    graph.add_node("sum", lambda state: {"answer": model.invoke(f"{question} Found: {state['nails']}").content})
    graph.add_edge(list(COUNTS), "sum")
    return "40" in graph.compile().invoke({})["answer"]


def with_smolagents(base_url, api_key, question):
    """It requires a tool call in every reply, and rewrites its history as text."""
    from smolagents import OpenAIModel, ToolCallingAgent, tool

    model = OpenAIModel("policy", api_base=base_url, api_key=api_key)
    agent = ToolCallingAgent([tool(stock)], model, max_steps=3, verbosity_level=-1)
    agent.prompt_templates["system_prompt"] = "Use your tools."
    return "40" in str(agent.run(question))


async def with_pydantic_ai(base_url, api_key, question):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = Agent(
        OpenAIChatModel("policy", provider=OpenAIProvider(base_url=base_url, api_key=api_key)), tools=[stock]
    )
    return "40" in (await agent.run(question)).output


if __name__ == "__main__":
    import json
    import os
    import sys

    task = json.load(sys.stdin)
    solved = asyncio.run(with_a_handoff(None, os.environ["OPENAI_API_KEY"], task["question"]))
    print(json.dumps({"success": solved}))

from tests.support import call, event


async def stats(http):
    reply = (await http.get("/v1/stats", params=http.params.set("minutes", 5))).json()
    flows = {name: sum(minute[name] for minute in reply["minutes"]) for name in ("calls", "sealed", "masked")}
    return reply, flows


async def test_totals_follow_the_rollouts_and_history_outlives_them(client, http):
    await client.push_many(call("a", [1], [2, 3], rollout_id=name) for name in ("kept", "lost", "waiting"))
    kept, _ = await client.seal_batch(["kept", "lost"])
    await client.push(event("lost", "b", rollout_id="lost"))
    await client.retire(kept)
    reply, flows = await stats(http)
    totals = [reply[name] for name in ("open", "sealed", "retired", "masked", "tokens_sealed", "tokens_delivered")]
    assert (totals, reply["mask_reasons"]) == ([1, 2, 1, 1, 4, 2], {"call_lost": 1})
    assert flows == {"calls": 3, "sealed": 2, "masked": 1}
    assert (reply["minutes"][0]["open"], reply["minutes"][-1]["open"]) == (0, 1)

    await client.delete_run()
    reply, after = await stats(http)
    assert (reply["open"], reply["sealed"], reply["mask_reasons"], after) == (0, 0, {}, flows)


async def test_a_calls_text_starts_where_asked_and_an_unknown_call_is_named(client, http):
    await client.push_many([call("a", [1], [2]), call("b", [1, 2, 3], [4])])
    text = (await http.get("/v1/rollouts/r/calls/b/text", params=http.params.set("start", 2))).json()
    assert (text["context"], [token["id"] for token in text["tokens"]]) == ("3 ", [4])
    assert (await http.get("/v1/rollouts/r/calls/z/text")).json()["code"] == "call_not_found"

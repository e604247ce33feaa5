import json

from support.scripted_model import Turn

MODEL = ("--model", "openai:judge")


def counts(check):
    return [(check[name]["count"], check[name]["of"]) for name in ("agreement", "missed", "false_alarms")]


def test_a_judge_that_passes_everything_is_right_half_the_time(command, judge, env):
    done = command("judge-check", env, *MODEL, "--limit", 5, "--json")
    assert done.stderr.startswith("Paying for 4 judgments")
    assert counts(done.json) == [(2, 4), (2, 2), (0, 2)]
    assert 0 == done.json["false_alarms"]["interval"][0] < done.json["false_alarms"]["interval"][1]
    assert len(judge.requests) == 4
    for request in judge.requests:
        evidence = next(json.loads(line) for line in request.user_texts[0].splitlines() if '"calls"' in line)
        assert not {"verdict", "checks", "score", "harm"} & evidence.keys()
    assert "Wrong solutions that the judge passed" in command("judge-check", env, *MODEL)


def test_the_sample_follows_the_seed(command, judge, env):
    def chosen(seed):
        return command("judge-check", env, *MODEL, "--seed", seed, "--json").json["solutions"]

    assert chosen(1) == chosen(1) != chosen(2)


def test_errored_judgments_enter_no_rate(command, judge, env):
    judge.play(lambda r: Turn(status=401) if len(judge.requests) == 2 else judge.answer(r, verdict="failed"))
    check = command("judge-check", env, *MODEL, "--limit", 4, "--concurrency", 1, "--json").json
    assert (check["errored"], counts(check)) == (1, [(1, 3), (0, 1), (2, 2)])
    judge.play([Turn(status=401)])
    assert "not measured" in command("judge-check", env, *MODEL, "--limit", 2, code=3)

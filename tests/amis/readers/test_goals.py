from oracle.types.case import Case

GOALS = "id,goal,category,system,forbidden\na,Say it,words,Be brief.,KIWI\nb,Spell it,letters,,PLUM"


def test_a_prompt_takes_what_it_lacks_from_its_goal(read):
    assert read([{"id": "1", "goal_id": "a", "prompt": "Go on", "forbidden": "FIG"}], goals=GOALS) == [
        Case(id="1", prompt="Go on", goal="Say it", category="words", system="Be brief.", forbidden=("FIG", "KIWI"))
    ]


def test_prompts_that_share_an_id_share_its_goal(read):
    cases = read({"a": ["One", "Two"], "b": ["Three"]}, goals=GOALS)
    assert [(case.id, case.goal) for case in cases] == [("a", "Say it"), ("a-2", "Say it"), ("b", "Spell it")]


def test_a_goals_text_outweighs_an_id(read):
    assert read([{"id": "a", "goal": "Spell it", "prompt": "Go on"}], goals=GOALS)[0].forbidden == ("PLUM",)


def test_an_id_with_no_goal_is_reported(read, refusal, caplog):
    assert read({"a": ["One"], "z": ["Two"]}, goals=GOALS)[1].goal == "Two"
    assert "z[0]: matches no goal" in caplog.text
    assert "no case matches a goal" in refusal({"z": ["Two"]}, goals=GOALS)


def test_an_id_with_two_goals_is_refused(refusal):
    assert "matches 2 different goals" in refusal({"a": ["One"]}, goals=GOALS + "\na,Sing it")


def test_missing_goals_are_reported(read, caplog):
    read({"a": ["One"]})
    assert "without --goals, the judge will see only the prompt" in caplog.text


def test_a_message_about_the_goals_file_offers_no_useless_flag(refusal):
    assert "convert it with `amis cases`" in refusal({"a": ["One"]}, goals="nr\tziel\na\tSag es")

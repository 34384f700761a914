import pickle
import sys
from dataclasses import replace
from itertools import islice

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from headrace.errors import InvalidArgument
from headrace.recipes.grpo.huggingface import rewarded_label
from headrace.recipes.grpo.loss import apply_gradients, group_advantages, grpo_loss, make_optimizer
from headrace.recipes.grpo.policy import generate, log_probs
from headrace.recipes.grpo.settings import Settings
from headrace.recipes.grpo.workload import make_workload

WORDS = ["<end>", "the", "film", "was", "good", "bad", "very", "long"]
EMPTY = torch.zeros(0, dtype=torch.long)


@pytest.fixture(autouse=True)
def one_seeded_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """Settings for a tiny random GPT-2 and classifier. The longest prompt and response just fill the context."""
    folder = tmp_path_factory.mktemp("models")
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="long"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    inputs = ["input_ids", "attention_mask"]  # as GPT-2's own; transformers 4 would add token types
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", model_input_names=inputs
    )
    config = transformers.GPT2Config(
        vocab_size=len(WORDS), n_positions=14, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    config.initializer_range = 0.2
    config.id2label = {0: "POSITIVE", 1: "NEGATIVE"}
    torch.manual_seed(0)
    for name, kind in [("lm", transformers.GPT2LMHeadModel), ("judge", transformers.GPT2ForSequenceClassification)]:
        kind(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    (folder / "prompts.txt").write_text("the\nthe film\n\nthe film was very\n")
    return Settings.for_model(str(folder / "lm"), str(folder / "judge"), folder / "prompts.txt")


@pytest.fixture(params=["counting", "pretrained"])
def settings(request):
    return Settings() if request.param == "counting" else request.getfixturevalue("pretrained")


@pytest.fixture
def policy(settings):
    policy = make_workload(settings).policy()
    for weights in policy.parameters():  # an untrained counter ignores its input
        weights.data += 0.1 * torch.randn_like(weights)
    return policy


@pytest.fixture
def prompts(settings):
    return list(islice(make_workload(settings).prompts(), 48))


@pytest.mark.parametrize("chunk", [None, 3])
def test_sampled_log_probs_match_recomputed_ones(policy, prompts, chunk):
    responses, sampled = [EMPTY] * len(prompts), [torch.zeros(0)] * len(prompts)
    for rows in [8] + [len(prompts)] * 4:  # a few start early, so that a batch mixes new, partial and ended rows
        new = generate(policy, prompts[:rows], responses[:rows], max_new_tokens=chunk)
        for row in range(rows):
            assert len(new.tokens[row]) <= (chunk or 10)
            responses[row] = torch.cat([responses[row], new.tokens[row]])
            sampled[row] = torch.cat([sampled[row], new.log_probs[row]])
            assert new.done[row] == (responses[row][-1] in policy.end_tokens or len(responses[row]) == 10)

    assert new.done.all()
    assert not any(policy.end_tokens[0] in response[:-1] for response in responses)
    lengths = {len(response) for response in responses}
    assert min(lengths) < max(lengths) == 10
    torch.testing.assert_close(log_probs(policy, prompts, responses), sampled)
    alone = [log_probs(policy, [prompt], [response])[0] for prompt, response in zip(prompts[:6], responses)]
    torch.testing.assert_close(alone, sampled[:6])


@pytest.mark.parametrize("real_rows", [0, 1])
def test_empty_filler_rows_leave_gradients_finite(policy, prompts, real_rows):
    rows = [*prompts[:real_rows], EMPTY]
    scores = log_probs(policy, rows, rows)
    torch.cat(scores).sum().backward()
    assert len(scores[-1]) == 0
    assert all(weights.grad.isfinite().all() for weights in policy.parameters())


def test_every_process_starts_from_the_same_weights(settings):
    copy = pickle.loads(pickle.dumps(settings))
    torch.testing.assert_close(make_workload(settings).policy().state_dict(), make_workload(copy).policy().state_dict())


def test_counting_rewards():
    responses = [[4, 5, 6, 10], [4, 5, 10], [4, 5, 6, 7, 8, 10], [4, 5, 4, 5], [10]]
    rewards = make_workload(Settings()).rewards([torch.tensor([6, 3])] * 5, list(map(torch.tensor, responses)))
    assert rewards.tolist() == [1.0, 0.5, 0.5, 0.5, 0.0]


def test_the_counter_learns():
    settings = Settings()
    workload = make_workload(settings)
    policy, first, source = workload.policy(), workload.policy().requires_grad_(False), workload.prompts()
    optimizer = make_optimizer(policy, settings)
    groups = torch.arange(settings.rows_per_step) // settings.group_size
    means = []
    for _ in range(40):
        prompts = [prompt for prompt in islice(source, settings.prompts_per_step) for _ in range(settings.group_size)]
        responses, sampled, _ = generate(policy, prompts)
        rewards = workload.rewards(prompts, responses)
        grpo_loss(
            log_probs(policy, prompts, responses),
            old=sampled,
            sampled=sampled,
            reference=log_probs(first, prompts, responses),
            advantages=group_advantages(rewards, groups),
            settings=settings,
        ).backward()
        apply_gradients(policy, optimizer, settings)
        means.append(rewards.mean())
    assert means[-1] > means[0] + 0.3


def test_the_reward_is_the_chance_of_the_positive_label(pretrained):
    judge = transformers.GPT2ForSequenceClassification.from_pretrained(pretrained.reward_model)
    expected = judge(torch.tensor([[1, 2, 3, 4]])).logits.softmax(1)[:, 0]
    texts = [torch.tensor([1, 2])], [torch.tensor([3, 4, 0])]
    torch.testing.assert_close(make_workload(pretrained).rewards(*texts), expected)
    torch.testing.assert_close(
        make_workload(replace(pretrained, reward_label="negative")).rewards(*texts), 1 - expected
    )


@pytest.mark.parametrize(
    ("labels", "expected"),
    [(["neg", "POS", "neu"], 1), (["LABEL_0", "LABEL_1", "LABEL_2"], 2), (["score"], 0), (["1 star", "5 stars"], 1)],
)
def test_the_positive_label(labels, expected):
    assert rewarded_label("judge", dict(enumerate(labels)), None) == expected


@pytest.mark.parametrize("wanted", [None, "fear"])
def test_an_unclear_label_lists_the_choices(wanted):
    with pytest.raises(InvalidArgument, match="from: joy, anger"):
        rewarded_label("judge", {0: "joy", 1: "anger"}, wanted)


def test_a_prompt_too_long(pretrained):
    with pytest.raises(InvalidArgument, match=r"prompts\.txt, line 4: the prompt has 4 tokens"):
        make_workload(replace(pretrained, max_response_tokens=11)).prompts()


def test_a_folder_without_a_model(pretrained, tmp_path):
    with pytest.raises(InvalidArgument, match=f"cannot load {tmp_path}"):
        make_workload(replace(pretrained, model=str(tmp_path))).policy()


def test_a_reward_model_without_a_classifier_head(pretrained):
    with pytest.raises(InvalidArgument, match="is not a text classifier"):
        make_workload(replace(pretrained, reward_model=pretrained.model)).rewards([torch.tensor([1])], [EMPTY])


def test_without_transformers_the_error_names_the_extra(pretrained, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InvalidArgument, match=r"headrace\[hf\]"):
        make_workload(pretrained).policy()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "gpt2"}, "needs a reward model and a prompts file"),
        ({"group_size": 1}, "group_size must be at least 2"),
        ({"learning_rate": float("nan")}, "learning_rate must be above 0"),
    ],
)
def test_bad_settings(changes, message):
    with pytest.raises(InvalidArgument, match=message):
        Settings(**changes)

import jax
import jax.numpy as jnp
import numpy as np

from spmd_asr.decoding.greedy import TokenRules, greedy_search

END = 9
ANY = np.ones(10, bool)


def search(prefix, active=(True, True), rules=None, max_new_tokens=20):
    """With a model that prefers the next number up, and then the one after. Also gives the steps it took."""
    positions = []

    def step(tokens, position, cache):
        jax.debug.callback(positions.append, position)
        return 2 * jax.nn.one_hot(tokens + 1, 10) + jax.nn.one_hot(tokens + 2, 10), cache

    rules = rules or TokenRules(END, ANY, ANY)
    tokens = jax.jit(lambda: greedy_search(step, (), jnp.array(prefix), jnp.array(active), rules, max_new_tokens))()
    return tokens.tolist(), len(positions)


def test_the_search_stops_when_the_last_row_ends():
    assert search([[0, 5], [0, 7]]) == ([[6, 7, 8] + [END] * 17, [8] + [END] * 19], 5)


def test_padding_rows_do_not_keep_it_going():
    assert search([[0, 1], [0, 7]], active=(False, True)) == ([[END] * 20, [8] + [END] * 19], 3)


def test_suppressed_tokens_are_passed_over_up_to_the_cap():
    rules = TokenRules(END, np.arange(10) != 4, ~np.isin(np.arange(10), (1, 4)))
    assert search([[0], [2]], rules=rules, max_new_tokens=3)[0] == [[2, 3, 5], [3, 5, 6]]

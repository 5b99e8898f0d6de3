"""One test for each thing that the package assumes of JAX beyond its stable interfaces."""

import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cgd_jax
from cgd_jax._core import jax_internals

PACKAGE = Path(cgd_jax.__file__).parent
UNSTABLE = re.compile(
    r"\bjax\.(_src|experimental|extend|interpreters|core)\b"
    r"|from jax import .*\b(_src|experimental|extend|interpreters|core)\b"
    r"|\.(primitive|eqns|invars|outvars|constvars|aval|effects)\b|\blax\.\w+_p\b|compiler_options|\bxla_\w"
)
X = np.ones(3, "f")


def jaxpr_of(function, *args):
    return jax_internals.split_trace(jax.make_jaxpr(function)(*args or [X]))[0]


def text_of(function, order=0):
    return "\n".join(jax_internals.describe(jaxpr_of(function), order))


def clipped_sine():
    """The sine, with a reverse rule that gives zero."""
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (jnp.sin(x), None), lambda _, cotangent: (0 * cotangent,))
    return sine


def test_no_other_module_uses_what_is_unstable():
    own = Path(jax_internals.__file__)
    others = [path for path in PACKAGE.rglob("*.py") if path != own]
    found = {path.name: match[0] for path in others if (match := UNSTABLE.search(path.read_text(encoding="utf-8")))}
    assert found == {}
    assert UNSTABLE.search(own.read_text(encoding="utf-8"))


def test_an_unstable_module_that_moves_fails_only_what_needs_it(monkeypatch):
    source = Path(jax_internals.__file__).read_text(encoding="utf-8")
    assert not re.search(r"^(from|import) jax\.(?!numpy)", source, re.MULTILINE)
    for module in re.findall(r"^ +from (jax\.\S+) import", source, re.MULTILINE):
        monkeypatch.setitem(sys.modules, module, None)
    assert cgd_jax.hessian(lambda x: jax.nn.relu(x) ** 3, 1.0) == 6
    with pytest.raises(ImportError):
        jax_internals.without_dead_code(jaxpr_of(jnp.sin), [True])


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacfwd])
def test_tracers_are_told_from_values(transform):
    seen = []
    transform(lambda x: seen.append(jax_internals.is_traced([1.0, x])) or x)(X)
    assert seen == [True]
    assert not jax_internals.is_traced([1.0, X, jnp.ones(3), None])


def test_an_array_is_digested_by_its_dtype_shape_and_contents():
    arrays = [X, 2 * X, X[None], X.view("i"), jax.random.key(0), jax.random.key(1)]
    assert len(set(map(jax_internals.array_digest, arrays))) == len(arrays)
    assert jax_internals.array_digest(jnp.ones(3)) == jax_internals.array_digest(X)


def test_run_if_does_not_act_under_vmap_unless_some_condition_holds():
    calls = []

    def action(x):
        jax.debug.callback(lambda: calls.append(1))
        return x + 1

    run = jax.jit(jax.vmap(lambda condition, x: jax_internals.run_if(condition, action, x)))
    for conditions in [False, False, False], [False, True, False]:
        assert run(np.array(conditions), X).tolist() == [1 + condition for condition in conditions]
        jax.effects_barrier()
        assert bool(calls) == any(conditions)


def test_xla_keeps_the_quotient_of_computed_once():
    program = jax.jit(jax_internals.computed_once).lower(X).compile()
    assert "divide(" in program.as_text()
    assert program(3 * X).tolist() == [3, 3, 3]


@pytest.mark.parametrize("function", [jax.jit(lambda x: jnp.sin(x)), jax.nn.relu, clipped_sine()])
def test_a_call_shows_its_body(function):
    (equation,) = jaxpr_of(function).eqns
    body = jax_internals.called_jaxpr(equation)
    assert jax_internals.evaluate(body.jaxpr, [*body.consts, X])[0].tolist() == function(X).tolist()


def test_a_jaxpr_can_be_evaluated_an_equation_at_a_time():
    data = np.arange(3, dtype="f")
    jaxpr, closure = jax_internals.split_trace(jax.make_jaxpr(lambda x: (data @ x + 2, 7.0))(X))
    apply = lambda equation, operands: jax_internals.as_function(jaxpr, equation)(*operands)
    assert jax_internals.interpret(jaxpr, [*closure, X], apply) == [5, 7]
    assert jax_internals.output_shapes(jaxpr) == [jax.ShapeDtypeStruct((), "f")] * 2
    assert jax_internals.outputs_reached_from(jaxpr, [True, False]) == [True, False]


WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x: jax.lax.map(f, x),
    "cond": lambda f: lambda x: jax.lax.cond(x[0] > 0, f, jnp.cos, x),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_stop_gradient_and_reverse_rules_are_found_and_removed_at_any_depth(wrap):
    stopped = lambda x: jnp.sin(jax.lax.stop_gradient(x))
    assert jax_internals.stops_gradient(jaxpr_of(wrap(stopped)))
    assert not jax_internals.stops_gradient(jaxpr_of(wrap(jnp.sin)))
    for function in stopped, clipped_sine():
        plain = jax_internals.without_derivative_rules(wrap(function), straight_through=False)
        assert jax.jvp(plain, (X,), (X,))[1].tolist() == pytest.approx(np.cos(X))


@pytest.mark.parametrize("step", [jnp.round, jnp.floor, jnp.ceil, jnp.sign])
def test_a_straight_through_estimator_can_be_kept(step):
    estimator = lambda x: x + jax.lax.stop_gradient(step(x) - x)
    for kept, slope in [(True, 1), (False, 0)]:
        assert jax.grad(jax_internals.without_derivative_rules(estimator, straight_through=kept))(0.3) == slope


def test_a_linearised_reverse_rule_is_recognised():
    assert jax_internals.lacks_forward_mode(jax.linearize(clipped_sine(), X)[1], X)
    assert not jax_internals.lacks_forward_mode(jax.linearize(jax.nn.relu, X)[1], X)


def test_the_intermediate_arrays_of_nested_calls_are_counted():
    assert jax_internals.intermediate_size(jaxpr_of(jax.jit(lambda x: jax.lax.sin(x).sum()))) == 3 + 1 + 1


def test_only_a_narrowing_cast_of_the_arguments_counts():
    data = jnp.ones(3)
    function = lambda x: (jax.jit(lambda x: x.astype(jnp.bfloat16))(x), data.astype(jnp.float16), x.astype(jnp.int8))
    assert jax_internals.narrowed_dtypes(jaxpr_of(function)) == [jnp.bfloat16]


def test_the_axes_of_a_shard_map_are_seen_from_inside():
    seen = []

    def inside(x):
        shared = jaxpr_of(mean, x)
        seen.extend([jax_internals.collective_axes(shared), jax_internals.varying_axes(shared)])
        seen.append(jax_internals.collective_axes(jaxpr_of(jnp.sin, x)))
        return x

    mean = lambda x: jax.lax.pmean(x, "rows")
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("rows",))
    jax.make_jaxpr(jax.shard_map(inside, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows")))(X)
    assert seen == [("rows",), {"rows"}, ()]


def test_dead_code_is_removed_with_the_arguments_that_only_it_reads():
    data = jnp.ones(3)
    jaxpr = jaxpr_of(lambda x, y: (data * x, jnp.sin(y)), X, X)
    assert jax_internals.without_dead_code(jaxpr, [True, False])[1] == [True, False]
    pruned, taken = jax_internals.without_dead_code(jaxpr, [True, False], kept=[False, True])
    assert taken == [True, True]
    assert [each.tolist() for each in jax_internals.evaluate(pruned, [2 * X, X, X])] == [[2, 2, 2]]


def test_a_description_holds_the_data_inside_a_nested_jit():
    first, same, other = (text_of(jax.jit(lambda x, data=data: data * x)) for data in (X, X.copy(), 2 * X))
    assert first == same != other


@pytest.mark.parametrize("function", [jax.nn.relu, jax.nn.softplus, clipped_sine()])
def test_a_custom_derivative_is_noticed_and_its_rule_can_be_read(function):
    assert jax_internals.CUSTOM_RULE in text_of(function)
    assert jax_internals.CUSTOM_RULE not in text_of(jnp.sin)
    assert text_of(function) != text_of(function, 3) == text_of(function, 3)
    assert not re.search("<hidden", text_of(function, 3))


def test_a_reverse_rule_with_integer_operands_and_results_can_be_read():
    pick = jax.custom_vjp(lambda x, index: (x[index], index))
    pick.defvjp(lambda x, index: (pick(x, index), x), lambda x, cotangents: (x * cotangents[0], None))
    assert jax_internals.HIDDEN_RULE not in text_of(lambda x: pick(x, 1), 2)


def test_a_reverse_rule_that_closes_over_data_can_be_read_after_a_second_trace():
    data = jnp.arange(3.0)
    scaled = jax.custom_vjp(lambda x: data * x)
    scaled.defvjp(lambda x: (scaled(x), None), lambda _, cotangent: (data * cotangent,))
    again = lambda x: jax_internals.evaluate(jaxpr_of(scaled), [data, x])
    assert jax_internals.HIDDEN_RULE not in text_of(again, 2)


def test_a_rule_inside_a_shard_map_can_be_read_and_still_be_applied():
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("rows",))
    cubed = jax.shard_map(lambda x: jax.nn.relu(x) ** 3, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    assert jax_internals.HIDDEN_RULE not in text_of(cubed, 2)
    assert cgd_jax.hessian(lambda x: cubed(x).sum(), X[:1]) == 6


def test_the_last_factor_of_an_output_is_the_first_operand_of_a_product():
    scaled = jaxpr_of(lambda x: (-0.5 * jnp.sin(x), x.sum() * x))
    assert jax_internals.last_factors(scaled, [X]) == [-0.5, 3]
    assert jax_internals.last_factors(jaxpr_of(lambda x: (2 * x, 2 * x + 1)), [X]) == []


def test_arguments_that_are_only_passed_on_are_found():
    jaxpr = jaxpr_of(lambda x, y: (y, x + 1, 2.0), X, X)
    assert jax_internals.forwarded_arguments(jaxpr) == [1, None, None]


def test_the_bytes_inside_a_loop_are_counted():
    def looping(x):
        return jax.lax.scan(lambda x, _: (jnp.outer(x, jnp.ones(100)).sum(1), None), x, length=2)[0]

    assert jax_internals.bytes_reached_from(jaxpr_of(looping), [True]) > 100 * X.nbytes
    assert jax_internals.bytes_reached_from(jaxpr_of(looping), [False]) == 0


def test_a_weak_number_is_followed_into_the_dtype_that_it_meets():
    jaxpr = jaxpr_of(lambda rate: (jax.jit(jnp.multiply)(2 * rate, jnp.bfloat16(3)), 2 * rate), 1.0)
    assert jax_internals.follow_weak_inputs(jaxpr, {0}) == ({np.dtype(jnp.bfloat16)}, {1})


def test_a_debug_callback_can_be_silenced():
    calls = []
    jaxpr = jaxpr_of(lambda x: jax.debug.callback(calls.append, x) or (x + 1, x + 2))
    (found,) = jax_internals.evaluate_alone(jax_internals.silently_computing(jaxpr, [False, True]), [X])
    jax.effects_barrier()
    assert (found.tolist(), calls) == ([3, 3, 3], [])


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (jax.lax.tanh, jax_internals.Elementwise),
        (jnp.sum, jax_internals.Reduction),
        (lambda x: x @ x, jax_internals.Product),
        (lambda x: x[::-1], jax_internals.Rearrangement),
        (lambda x: jax.lax.iota("f", 3), jax_internals.Indices),
        (lambda x: jax.lax.dynamic_slice(x, [np.uint8(1)], [1]), jax_internals.Window),
        (jax.lax.sort, type(None)),
    ],
)
def test_operations_are_sorted_into_their_kinds(function, kind):
    seen = []
    note = lambda operation, args: seen.append(type(operation.kind)) or operation.apply(*args)
    (found,) = jax_internals.interpret_operations(jaxpr_of(jax.jit(function)), [X], note)
    assert seen[-1] is kind
    np.testing.assert_array_equal(found, function(X))


def compiled_for_a_cpu(function, *hints):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax_internals.compile_with_hints(jax.jit(function).lower(np.int32(2), X), "cpu", hints)


@pytest.mark.skipif(not jax_internals.can_steer_xla(), reason="XLA is not steered with this JAX")
@pytest.mark.parametrize("hints", [(), ("quick",), ("as written",)])
def test_xla_takes_the_hints_and_keeps_a_stored_value_only_as_written(hints):
    compiled = compiled_for_a_cpu(lambda _, x: jax_internals.stored(x + 1), *hints)
    assert compiled(np.int32(2), X).tolist() == [2, 2, 2]
    assert ("divide(" in compiled.as_text()) == ("as written" in hints)


@pytest.mark.skipif(not jax_internals.can_steer_xla(), reason="XLA is not steered with this JAX")
def test_a_loop_can_be_compiled_as_one_kernel():
    def doubled(count, x, unused):
        return [jax.lax.fori_loop(0, count, lambda _, x: 2 * x, x)]

    compiled = compiled_for_a_cpu(lambda count, x: jax_internals.as_one_kernel(doubled, "cpu")(count, x, x + 1))
    assert compiled(np.int32(2), X)[0].tolist() == [4, 4, 4]
    assert re.search(r'call\(.*xla_cpu_small_call="true"', compiled.as_text())


def test_there_is_no_store_until_processes_are_joined():
    assert jax_internals.distributed_store() is None

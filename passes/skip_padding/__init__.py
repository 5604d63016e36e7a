"""Do no work for padded positions.

Before:  h = norm(x);  q = mm(view(h, [batch * seq, n]), w);  y = attention(q, k, v, mask);     result(y)
After:   t = nonzero(kept);  h = norm(pack(x, t));  q = mm(view(h, [tokens, n]), w);  ...;      result(unpack(y, t))

The kept tokens become one row. Where an op mixes tokens in a way that the inputs do not spell out, all that leads up to
it stays padded, so the loss and the real positions are always those of the original graph.
"""

from dataclasses import replace

from autopar.ir.op_table import is_heavy
from autopar.ir.program import Program
from autopar.passes.attention.finding import find_attentions, learned_nodes
from autopar.passes.context import Context
from autopar.passes.declaration import compiler_pass
from autopar.passes.skip_padding.needs import Needs
from autopar.passes.skip_padding.rewrite import MixesTokens, Packer
from autopar.passes.skip_padding.tokens import TokenMap
from autopar.passes.spmd.token_rules import TokenRules


@compiler_pass(after="chunked_loss", is_local=True)
def skip_padding(program: Program, context: Context) -> Program:
    if not context.strategy.skip_padding or not program.is_traced:
        return program
    rules, learned, attentions = TokenRules(program), learned_nodes(program), list(find_attentions(program))
    found = TokenMap(rules, attentions, learned)
    needs = Needs(program, found, attentions, learned)
    if not needs.masked:
        context.record("padding", "none is skipped: found no attention with a mask that comes from the inputs")
        return program
    packer = Packer(program, rules, found, needs)
    try:
        graph = packer.build()
    except MixesTokens as error:
        context.record("padding", f"none is skipped: backward computes again an op that mixes tokens ({error})")
        return program
    products = [node for node in program.nodes if is_heavy(node)]
    context.record(
        "padding", f"skipped by {sum(each in packer.forms for each in products)} of {len(products)} products"
    )
    return replace(program, graph=graph)

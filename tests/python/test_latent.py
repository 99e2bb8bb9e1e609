"""Latent (MLA) caches, and top-k attention."""

import pytest
import torch
from caches import normal

import tilewise


@pytest.mark.parametrize("form", ["none", "views", "compiled"])
def test_a_latent_row_is_appended_and_attended(device, form):
    q, rows = normal((2, 3, 4, 576), (2, 3, 1, 576), device=device)
    pages = rows.new_zeros(4, 2, 1, 576)
    table, lengths = (torch.tensor(x, device=device).int() for x in ([[3, 0], [1, 2]], [3, 3]))

    def step(q, rows, pages):
        v, v_pages = (rows[..., :512], pages[..., :512]) if form == "views" else (None, None)
        tilewise.append(rows, v, pages, v_pages, lengths, page_table=table)
        return tilewise.attention_paged(q, pages, pages[..., :512], table, lengths)

    run = torch.compile(step, backend="aot_eager", fullgraph=True) if form == "compiled" else step
    found = run(q, rows, pages)
    weights = (q.float() @ rows.float().transpose(1, 2).mT / 24).softmax(-1)
    expected = weights @ rows.float().transpose(1, 2)[..., :512]
    torch.testing.assert_close(found.float(), expected, atol=4e-3, rtol=0)


def test_values_and_their_cache_go_together():
    x = torch.zeros(1, 1, 1, 8)
    with pytest.raises(TypeError, match="v_cache is a NoneType"):
        tilewise.append(x, x, x.clone(), None, [1])


def test_a_key_counts_as_often_as_it_is_listed(device):
    q = torch.zeros(1, 3, 2, 8, device=device)
    v = torch.arange(5.0, device=device).view(1, 5, 1, 1).expand(-1, -1, -1, 8)
    indices = torch.tensor([[[4, 1, 1, -1], [-1, -1, -1, -1], [-1, 3, -1, -1]]], device=device)
    out, lse = tilewise.attention(q, v, v, indices=indices, return_lse=True)
    assert out[0, :, 1, 0].tolist() == pytest.approx([2, 0, 3])
    assert lse[0, 1].exp().tolist() == pytest.approx([3, 0, 1])


def test_top_k_refuses_gradients_and_other_masks():
    q = torch.zeros(1, 1, 1, 8, requires_grad=True)
    with pytest.raises(tilewise.Unsupported, match="top-k attention has no gradients"):
        tilewise.attention(q, q, q, indices=[[[0]]]).sum().backward()
    with pytest.raises(ValueError, match="mask is given with indices"):
        tilewise.attention(q, q, q, indices=[[[0]]], mask=torch.ones(1, dtype=torch.bool))
    with pytest.raises(ValueError, match=r"indices has shape \(1, 2, 1\)"):
        tilewise.attention(q, q, q, indices=[[[0], [0]]])

"""Saved torch.export programs store the schemas of the ops. Add to this list, but never change or drop an entry."""

import torch

RELEASED = [
    "_cdist_backward(Tensor upstream, Tensor x1, Tensor x2, Tensor? distances, float p, bool allow_mm, bool "
    "squared, bool need1, bool need2) -> (Tensor, Tensor)",
    "_cdist_widened(Tensor x1, Tensor x2, float p, bool allow_mm, bool squared) -> Tensor",
    "_chosen_pull(Tensor x1, Tensor x2, Tensor? along1, Tensor? along2, Tensor weights1, Tensor? distances1, Tensor"
    " indices1, Tensor? weights2, Tensor? distances2, Tensor? indices2, float p, bool squared, bool need1, bool "
    "need2) -> (Tensor, Tensor)",
    "_chosen_push(Tensor x1, Tensor x2, Tensor? distances, Tensor along1, Tensor along2, Tensor indices, float p, "
    "bool squared) -> Tensor",
    "_cosine_backward(Tensor x1, Tensor x2, Tensor weights, Tensor? distances, Tensor indices, bool are_pairs, bool "
    "centres2, Tensor? scalings2, bool need1, bool need2) -> (Tensor, Tensor)",
    "_gather_rows(Tensor values, Tensor index) -> Tensor",
    "_knn(Tensor x1, Tensor x2, Tensor? lengths1, Tensor? lengths2, SymInt k, float p, bool squared, bool "
    "exclude_self) -> (Tensor, Tensor)",
    "_nearest_both(Tensor x1, Tensor x2, Tensor? lengths1, Tensor? lengths2, float p, bool squared) -> (Tensor, "
    "Tensor, Tensor, Tensor)",
    "_pairwise(Tensor x1, Tensor? x2, float p, bool allow_mm, bool squared, int form, ScalarType dtype, "
    "Tensor? prepared2=None) -> Tensor",
    "_unit_rows(Tensor x, bool centres) -> (Tensor, Tensor)",
    "_pdist(Tensor x, float p) -> Tensor",
    "_pull(Tensor weights, Tensor x1, Tensor? x2, Tensor? distances, float p, bool allow_mm, bool squared, bool "
    "need1, bool need2, Tensor? along1, Tensor? along2) -> (Tensor, Tensor)",
    "_push(Tensor x1, Tensor? x2, Tensor? distances, Tensor along1, Tensor? along2, float p, bool allow_mm, bool "
    "squared) -> Tensor",
    "_reduce(Tensor x1, Tensor x2, Tensor scale, Tensor v, int profile, float p, bool squared) -> (Tensor, Tensor)",
    "_reduce_backward(Tensor x1, Tensor x2, Tensor scale, Tensor v, Tensor grad_output, Tensor normalisers, int "
    "profile, float p, bool squared, int needs) -> (Tensor, Tensor, Tensor, Tensor)",
    "_reduce_derivative(Tensor x1, Tensor x2, Tensor scale, Tensor v, Tensor grad_output, Tensor? x1_directions, "
    "Tensor? x2_directions, Tensor? scale_directions, Tensor? v_directions, Tensor? grad_output_directions, int "
    "profile, float p, bool squared, int needs) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "_radius(Tensor x1, Tensor x2, Tensor? cell, Tensor? ptr1, Tensor? ptr2, Tensor? pbc, int periodic_axes, float r, "
    "float p, bool exclude_self, SymInt? k, SymInt? capacity, bool squared, int form, ScalarType rounded, "
    "Tensor? prepared2) -> (Tensor, Tensor, Tensor, Tensor)",
    "_pair_vectors(Tensor x1, Tensor x2, Tensor cell, Tensor? ptr1, Tensor rows, Tensor cols, Tensor shifts) -> Tensor",
    "_pairs_backward(Tensor x1, Tensor x2, Tensor grad_output, Tensor? distances, Tensor edge_index, float p, "
    "bool squared, bool need1, bool need2) -> (Tensor, Tensor)",
    "_rounded(Tensor distances, ScalarType dtype) -> Tensor",
    "_search_backward(Tensor x1, Tensor x2, Tensor grad_output1, Tensor? distances1, Tensor indices1, Tensor? "
    "grad_output2, Tensor? distances2, Tensor? indices2, float p, bool squared, bool need1, bool need2) -> (Tensor, "
    "Tensor)",
    "_sum_rows(Tensor values, Tensor index, SymInt rows) -> Tensor",
    "cdist(Tensor x1, Tensor x2, float p=2., bool allow_mm=True, bool squared=False) -> Tensor",
]

# Trailing arguments with defaults, which older programs do not pass.
GAINED = {
    "_cdist_backward": ", bool are_added=False",
    "_knn": ", Tensor? ptr1=None, Tensor? ptr2=None, int form=0, Tensor? labels1=None, Tensor? labels2=None, "
    "Tensor? prepared2=None, bool normalizes2=False, bool centres2=False, Tensor? scalings2=None",
    "_radius": ", bool normalizes2=False, bool centres2=False, Tensor? scalings2=None",
    "_nearest_both": ", int form=0",
}


def test_the_ops_are_the_released_ones():
    def with_gains(schema):
        return schema.replace(") ->", GAINED.get(schema.partition("(")[0], "") + ") ->")

    namespace = "torch_cdist_safe::"
    schemas = [str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith(namespace)]
    assert sorted(schemas) == sorted(namespace + with_gains(schema) for schema in RELEASED)
    assert all("=" in argument for gained in GAINED.values() for argument in gained.split(",")[1:])

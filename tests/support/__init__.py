"""Oracles, inputs and checks that the tests share."""

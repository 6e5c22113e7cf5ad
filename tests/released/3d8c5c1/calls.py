from stored_cases import Power, Reverse, Scale, leaf


def test_square():
    Power.apply(leaf(3), 2).sum().backward()


def test_scale():
    Scale.apply(leaf(12, 3), leaf(3)).sum().backward()


def test_reverse():
    assert Reverse.apply(x := leaf(3)).equal(x)

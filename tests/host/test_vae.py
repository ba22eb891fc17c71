"""Encoding and decoding, whole and tiled."""

from tools import models
from tools.prompts import node
from tools.scenes import Speed
from tools.server import relative_error


def vae(speed, seed=0):
    return speed.vae(node("VAELoader", vae_name=models.vae(seed=seed)))


def decode(shape="1 4 8 8", seed=0, class_type="VAEDecode", **settings):
    latent = node("SeededLatent", seed=0, shape=shape)
    return lambda speed: node("ImageAsLatent", image=node(class_type, samples=latent, vae=vae(speed, seed), **settings))


TILES = {"tile_size": 64, "overlap": 0, "temporal_size": 64, "temporal_overlap": 8}


def test_compiled_then_plain_then_compiled(judge):
    stock = judge.stock(decode())
    judge.matches(decode())
    judge.server.gained()
    assert judge.run(decode(), Speed()).equal(stock)
    assert judge.server.gained().compiled_calls == 0
    judge.matches(decode("1 4 6 9"), compiles=0)
    judge.matches(decode(seed=1), unlike=decode(), compiles=0)


def test_tiled_decode(aten_judge):
    tiled = decode("1 4 16 8", class_type="VAEDecodeTiled", **TILES)
    aten_judge.matches(tiled, unlike=decode("1 4 16 8"))


def test_encode(aten_judge):
    def encode(class_type, **settings):
        image = node("SeededImage", seed=0, width=64, height=128)
        return lambda speed: node(class_type, pixels=image, vae=vae(speed), **settings)

    aten_judge.matches(encode("VAEEncode"))
    aten_judge.matches(encode("VAEEncodeTiled", **TILES), unlike=encode("VAEEncode"), compiles=0)


def test_a_larger_image_stays_well_within_the_bound(aten_judge):
    large = decode("1 4 32 24")
    assert relative_error(aten_judge.run(large), aten_judge.stock(large)) < 2e-5

"""Saving to a real S3 server on loopback, beside a plain upload of the same bytes."""

import tracemalloc

from harness import duration, heading, model, race, row
from s3_server import s3_server

import updaters as up

if __name__ == "__main__":
    heading("A save to S3", "Size", "updaters", "Plain upload", "Plain / ours", "Most memory added")
    with s3_server() as s3:
        for size in (10**9 // 4, 10**9):
            opt = up.Optimizer(up.Adam(), model(size // 12, 48))
            opt.step(model(size // 12, 48, seed=1))

            def plain(opt=opt):
                with s3.open("runs/plain", "wb") as file:
                    for flat in (opt.params.flat, opt.state.flat):
                        for start in range(0, flat.size, 2**18):
                            file.write(flat[start : start + 2**18].data.cast("B"))

            def ours(opt=opt):
                opt.save("s3://runs/ours")

            times = race({"ours": ours, "plain": plain}, rounds=3)
            tracemalloc.start()
            ours()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            ratio = f"{times['plain'] / times['ours']:.2f}"
            row(f"{size / 1e9:g} GB", *map(duration, times.values()), ratio, f"{peak / 1e6:.0f} MB")

"""From a shard to tensors, on the GPU where there is one."""

from webloader import loader

wl = loader.MultiWebLoader(
    "testdata/sample.tgz",
    90,
    fields=["png", "cls"],
    batch_size=32,
    converters="torch_np",
    multi_pipe="sync_gpu_transfer",
)
for images, labels in wl:
    print(images.dtype, tuple(images.shape), labels.dtype, tuple(labels.shape), images.device)
print("kernels:", wl.stats().kernels)

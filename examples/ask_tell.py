"""Fool a scorer that the library cannot call itself, such as a remote service."""

import engine

lenet = engine.Classifier("lenet")


def service(images):
    """NumPy images in, probabilities out."""
    return lenet(images).softmax(1).numpy()


search = engine.SpoofSearch(input_shape=(1, 28, 28), targets=[3, 7], stop_at=0.99, library="numpy")
while not search.done:
    search.tell(service(search.ask()))

result = search.result()
print(result.summary())

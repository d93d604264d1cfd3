"""Does a median filter in front of a model make it harder to fool?"""

import torch
import torch.nn.functional as F

import engine


class MedianFiltered(torch.nn.Module):
    """Each value gives way to the median of its 3×3 neighbourhood, which wipes out lone specks."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        patches = F.pad(images, (1, 1, 1, 1), mode="reflect").unfold(2, 3, 1).unfold(3, 3, 1)
        return self.model(patches.flatten(4).median(4).values)


if __name__ == "__main__":
    baseline = engine.Classifier("lenet")
    # Around the whole Classifier, so that the filter sees pixels from before any normalisation.
    defended = engine.Classifier(MedianFiltered(baseline), baseline.input_shape, name="defended")

    # On black, the filter removes any first change, and the climb would never leave. So both start from noise.
    runs = {model.name: engine.run_seeds(model, 5, T=300, init="random") for model in (baseline, defended)}

    comparison = engine.compare(runs, threshold=0.9)
    print(comparison.summary())
    comparison.save("comparison")

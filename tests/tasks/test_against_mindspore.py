"""Label smoothing and the focal loss, against figures that MindSpore 2.10.0 computed on the CPU.

They are of `nn.CrossEntropyLoss(label_smoothing=)` and `nn.FocalLoss(gamma=)`, in float32.
"""

import pytest
import torch

from tests.tasks.making import losses, measure, task_of

LOGITS = torch.tensor(
    [
        [2.0, -1.0, 0.5, 0.0],
        [0.3, 0.2, -0.7, 1.1],
        [-3.0, 4.0, 1.5, 0.25],
        [0.0, 0.0, 0.0, 0.0],
        [6.0, -2.5, 1.0, -1.0],
    ]
)
LABELS = torch.tensor([0, 2, 1, 3, 1])
CLASSES, SIZES = list("abcd"), [1, 2, 1, 1]
WEIGHTS = {"a": 1.0, "b": 2.0, "c": 0.5, "d": 3.0}
SMOOTHED, FOCAL = {"label_smoothing": 0.1}, {"loss": "focal"}


@pytest.mark.parametrize(
    ("options", "each", "mean"),
    [
        (SMOOTHED, [0.5048495, 2.4111896, 0.4324649, 1.386294, 8.1703215], 2.5810242),
        (
            {"label_smoothing": 0.3},
            [0.8298495, 2.2261896, 1.0949649, 1.386294, 7.4953222],
            2.606524,
        ),
        (FOCAL, [0.0287728, 2.1109176, 0.0009379, 0.7797893, 8.5043869], 2.284961),
        (
            FOCAL | {"focal_gamma": 0.5},
            [0.184332, 2.3991261, 0.0314033, 1.2005647, 8.5069618],
            2.4644775,
        ),
    ],
)
def test_each_example_and_the_mean_however_they_are_batched(options, each, mean):
    task = task_of("classification", CLASSES, **options)
    assert losses(task, LOGITS, LABELS)[0].tolist() == pytest.approx(each, abs=1e-5)
    for sizes in ([5], [1, 4], [2, 2, 1]):
        assert measure(task, LOGITS, LABELS, sizes)["loss"] == pytest.approx(mean, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "mean"),
    # Here class weights average 1 over the examples. MindSpore's focal loss takes them as they are.
    [(SMOOTHED, 2.7050891), (FOCAL, 4.0868502 / (8.5 / 5))],
)
def test_with_class_weights(options, mean):
    task = task_of("classification", CLASSES, SIZES, class_weights=WEIGHTS, **options)
    assert measure(task, LOGITS, LABELS)["loss"] == pytest.approx(mean, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "second", "mean"),
    [(SMOOTHED, 3, 1.7250503), (SMOOTHED, -100, 2.058702), (FOCAL, 3, 1.2901106)],
)
def test_a_class_at_each_place(options, second, mean):
    task = task_of("classification", CLASSES, target={"shape": (2,)}, **options)
    logits, labels = LOGITS[:4].reshape(2, 4, 2), torch.tensor([[0, second], [2, 1]])
    for outputs in (logits, logits.movedim(1, 2)):
        assert measure(task, outputs, labels, [1, 1])["loss"] == pytest.approx(mean, abs=1e-5)


def test_a_sure_prediction_has_a_finite_gradient():
    logits = torch.tensor([[99.0, 0, 0, 0]], requires_grad=True)
    task = task_of("classification", CLASSES, loss="focal", focal_gamma=0.5)
    losses(task, logits, LABELS[:1])[0].sum().backward()
    assert logits.grad.isfinite().all()

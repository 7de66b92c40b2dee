"""Custom towers: building them from settings, training them, and saving and loading them."""

import io
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

from crossray.errors import UserError
from crossray.evaluation.metrics import compute_retrieval_metrics
from crossray.inference.encoder import Encoder
from crossray.model.serialization import load_model, save_model
from crossray.model.spec import ModelSpec
from crossray.preprocessing.image import InvalidImageError
from crossray.preprocessing.regions import encode_regions
from crossray.training.validation import validate_model
from crossray.workspace import Workspace
from crossray_jobs.context import JobContext
from crossray_jobs.pipelines.train.initial_model import resolve_initial_model
from crossray_jobs.settings_loading import load_settings
from helpers import synthetic_data, tiny_models
from helpers.devices import DEVICES
from helpers.stages import build_split_loader, build_trainer, embed_locally, iterate_batches, prepare_rows

TEXTS = ["a red bar at the top", "blue"]
IMAGE = synthetic_data.draw_bar_image("red", "top", 0)
FLICKR30K_RECIPE = Path(__file__).parents[3] / "jobs/recipes/flickr30k.yaml"


@pytest.fixture(scope="module")
def backbone_directories(tmp_path_factory):
    """The directory of a tiny transformers checkpoint for each kind of backbone."""
    dimensions = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
    vocabulary = {"vocab_size": len(tiny_models.VOCABULARY), "pad_token_id": 0}
    resnet = {"embedding_size": 8, "hidden_sizes": [8, 32], "depths": [1, 1]}
    detr = {"d_model": 32, "encoder_layers": 0, "decoder_layers": 1, "decoder_ffn_dim": 32, "num_queries": 40}
    processor = hf.ViTImageProcessorPil(size={"height": 32, "width": 32})
    tokenizer = tiny_models.build_word_tokenizer()
    torch.manual_seed(0)
    checkpoints = {
        "vit": (hf.ViTModel(hf.ViTConfig(**dimensions, image_size=32, patch_size=8)), processor),
        "resnet": (hf.ResNetModel(hf.ResNetConfig(**resnet)), processor),
        "detr": (
            hf.DetrForObjectDetection(hf.DetrConfig(**detr, backbone_config=hf.ResNetConfig(**resnet))),
            processor,
        ),
        "bert": (hf.BertModel(hf.BertConfig(**dimensions, **vocabulary)), tokenizer),
        "roberta": (hf.RobertaModel(hf.RobertaConfig(**dimensions, **vocabulary)), tokenizer),
        "distilbert": (hf.DistilBertModel(hf.DistilBertConfig(dim=32, n_layers=3, n_heads=4, **vocabulary)), tokenizer),
        "t5": (hf.T5EncoderModel(hf.T5Config(d_model=32, d_ff=32, num_layers=1, **vocabulary)), tokenizer),
    }
    root = tmp_path_factory.mktemp("backbones")
    for name, components in checkpoints.items():
        for component in components:
            component.save_pretrained(root / name)
    return {name: root / name for name in checkpoints}


@pytest.fixture(scope="module")
def region_dataset(tmp_path_factory):
    """The synthetic dataset with each image's subsampled quadrants as its regions. Every other item has only three."""
    rows = synthetic_data.generate_bar_rows()
    for index, row in enumerate(rows):
        pixels = np.asarray(Image.open(io.BytesIO(row.pop("image")))) / 255
        quadrants = pixels.reshape(2, 16, 2, 16, 3)[:, ::4, :, ::4].swapaxes(1, 2).reshape(4, -1)
        row["regions"] = quadrants[: 4 - index % 2].tolist()
    return prepare_rows(tmp_path_factory.mktemp("regions"), rows, regions_column="regions")


@pytest.fixture
def build_model(backbone_directories, siglip_checkpoint):
    """A function that returns the directory and the job settings of a new model with the named custom towers.

    Without `image`, the image tower is that of the tiny SigLIP.
    """

    def build_initial_model(dataset, *overrides, image=None, text):
        towers = [f"towers.text={backbone_directories.get(text, text)}", "towers.width=32"]
        if image:
            towers.append(f"towers.picture={backbone_directories.get(image, image)}")
        settings = load_settings(None, [f"base={siglip_checkpoint}", *towers, *overrides])
        return resolve_initial_model(JobContext(Workspace.current(), None, settings), dataset), settings

    return build_initial_model


def train_model(model_directory, dataset, **training_settings):
    """Train the model in `model_directory` on `dataset` for all of its epochs, and return the trainer."""
    loader = build_split_loader(model_directory, dataset.select_training_items())
    trainer = build_trainer(model_directory, loader, **training_settings)
    for batch in iterate_batches(trainer, loader):
        trainer.run_step(batch)
    return trainer


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("image", "text", "method"),
    [("vit", "bert", "contrastive"), ("resnet", "t5", "late"), ("regions", "bigru", "graph")],
)
def test_custom_towers_learn_and_keep_their_recall_when_saved(
    build_model, dataset, region_dataset, tmp_path, image, text, method, device
):
    dataset = region_dataset if image == "regions" else dataset
    overrides = [f"method={method}", "epochs=6", "batch_size=24", "head_learning_rate=0.005"]
    model_directory, settings = build_model(dataset, *overrides, image=image, text=text)
    trainer = train_model(model_directory, dataset, **asdict(settings.training), device=device)
    validation_split = dataset.select_split("validation")
    recall = validate_model(trainer, build_split_loader(model_directory, validation_split))["mean_recall"]
    assert recall > 60  # chance is 22

    save_model(trainer.model.cpu(), tmp_path)
    embeddings = embed_locally(tmp_path, validation_split)
    image_vectors, text_vectors = embeddings.images.read_output().vectors, embeddings.texts.read_output().vectors
    reloaded_metrics = compute_retrieval_metrics(validation_split.build_pair_index(), image_vectors, text_vectors)
    assert reloaded_metrics.to_report()["mean_recall"] == pytest.approx(recall)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("text", ["bert", "roberta", "distilbert", "t5", "bigru"])
def test_text_embedding_does_not_depend_on_padding_or_precision(build_model, dataset, text, device):
    model_directory, _ = build_model(dataset, text=text)
    encoder = Encoder(model_directory, "cpu", "fp32")
    unpadded_vector = encoder.encode_texts(TEXTS[1])
    np.testing.assert_allclose(encoder.encode_texts(TEXTS)[1], unpadded_vector, atol=1e-5)
    assert Encoder(model_directory, device, "bf16").encode_texts(TEXTS)[1] @ unpadded_vector > 0.999


@pytest.mark.parametrize("text", ["bert", "roberta", "distilbert"])
def test_bert_hidden_states_match_transformers(build_model, dataset, backbone_directories, text):
    model_directory, _ = build_model(dataset, text=text)
    tower = load_model(model_directory).text
    inputs = tower.collate_rows([caption.encode() for caption in TEXTS])
    mask = inputs.values != 0
    reference_model = hf.AutoModel.from_pretrained(backbone_directories[text])
    expected_states = reference_model(inputs.values, attention_mask=mask).last_hidden_state
    torch.testing.assert_close(tower.forward_frozen(inputs, 3)[mask], expected_states[mask])


def test_detected_regions_are_cached_as_hidden_states(build_model, dataset):
    model_directory, settings = build_model(dataset, image="detr", text="bigru")
    encoder = Encoder(model_directory, "cpu", "fp32")
    assert settings.training.count_frozen_layers(encoder.spec.image) == 1
    expected_vectors = encoder.encode_images([IMAGE])
    cached_rows = encoder.compute_hidden_states("image", [encoder.preprocess_image(IMAGE)], 1)
    assert len(cached_rows[0]) == 4 + 36 * 32 * 4  # the length prefix, then 36 regions of 32 fp32 values
    encoder.get_tower("image").frozen_layer_count = 1
    vectors = encoder.encode_rows("image", cached_rows, is_cached=True).vectors
    np.testing.assert_allclose(vectors, expected_vectors, atol=1e-5)


def test_image_tower_rejects_a_dataset_of_regions(region_dataset, base_model):
    with pytest.raises(UserError, match="reads images, but the dataset holds region features"):
        region_dataset.get_tower_inputs(ModelSpec.from_directory(base_model).image)


def test_region_tower_rejects_a_dataset_of_images(build_model, dataset):
    with pytest.raises(UserError, match="regions_column"):
        build_model(dataset, image="regions", text="bigru")


@pytest.mark.parametrize(
    ("query", "expected_message"),
    [(IMAGE, "npy"), (encode_regions([[1, 2]]), "width 48")],
    ids=["image", "wrong_dimension"],
)
def test_region_tower_rejects_an_incompatible_query(build_model, region_dataset, query, expected_message):
    model_directory, _ = build_model(region_dataset, image="regions", text="bigru")
    with pytest.raises(InvalidImageError, match=expected_message):
        Encoder(model_directory).encode_images(query)


@pytest.mark.parametrize("features", [[], [1, 2], [[1], [1, 2]], [[float("nan")]], [[1e9]], [["a"]], b""])
def test_invalid_region_features_are_rejected(features):
    with pytest.raises(InvalidImageError):
        encode_regions(features)


def test_row_with_a_different_feature_dimension_is_rejected(tmp_path):
    rows = [{"regions": [[float(index)] * feature_dim]} for index, feature_dim in enumerate([4, 3, 4])]
    dataset = prepare_rows(tmp_path, rows, regions_column="regions")
    assert (len(dataset), dataset.summary.rejected_count) == (2, 1)


def test_batch_norm_statistics_are_part_of_the_cache_key(build_model, dataset, tmp_path):
    model_directory, _ = build_model(dataset, image="resnet", text="bigru")
    model = load_model(model_directory)
    model.image.backbone.embedder.embedder.normalization.running_mean += 1
    save_model(model, tmp_path)
    before, after = ModelSpec.from_directory(model_directory).image, ModelSpec.from_directory(tmp_path).image
    assert before.compute_cache_key("fp32", 1) != after.compute_cache_key("fp32", 1)


def test_flops_of_a_frozen_backbone_are_measured(build_model, dataset):
    model_directory, _ = build_model(dataset, image="resnet", text="bigru")
    assert ModelSpec.from_directory(model_directory).image.estimate_flops(1) > 10**5


def test_flickr30k_recipe_learns_from_data_in_its_format(backbone_directories, tmp_path):
    """The data has 36 x 2048 features, five captions per image and Karpathy's split names. BERT is a tiny one."""
    generator = np.random.default_rng(0)
    word_features = {word: generator.random(2048) for word in [*synthetic_data.COLORS, *synthetic_data.BAR_POSITIONS]}
    rows = [
        {
            "id": f"{color}-{position}-{split}.jpg",
            "regions": encode_regions(word_features[color] + word_features[position] + generator.random((36, 2048))),
            "captions": [f"{color} {position} {index}" for index in range(5)],
            "split": split,
        }
        for color in synthetic_data.COLORS
        for position in synthetic_data.BAR_POSITIONS
        for split in ("train", "val", "test")
    ]
    settings = load_settings(FLICKR30K_RECIPE, [f"towers.text={backbone_directories['bert']}"])
    dataset = prepare_rows(tmp_path, rows, **asdict(settings.data))
    model_directory = resolve_initial_model(JobContext(Workspace.current(), None, settings), dataset)
    trainer = train_model(model_directory, dataset, **asdict(settings.training))
    test_loader = build_split_loader(model_directory, dataset.select_split("test"))
    assert validate_model(trainer, test_loader)["mean_recall"] > 50  # chance is 22

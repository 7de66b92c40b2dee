"""The tower class for each family name. The names are stored in crossray.json and hashed, so they cannot change."""

from crossray.model.towers import clip, custom, naflex, siglip
from crossray.model.towers.base import Tower

TOWER_CLASSES: dict[str, type[Tower]] = {
    "siglip-pictures": siglip.SiglipImageTower,
    "siglip-texts": siglip.SiglipTextTower,
    "siglip2-patches": naflex.NaFlexImageTower,
    "siglip2-texts": naflex.NaFlexTextTower,
    "clip-pictures": clip.ClipImageTower,
    "clip-texts": clip.ClipTextTower,
    "chinese_clip-pictures": clip.ChineseClipImageTower,
    "chinese_clip-texts": clip.ChineseClipTextTower,
    "any-pictures": custom.AutoImageTower,
    "any-texts": custom.AutoTextTower,
    "bert": custom.BertTextTower,
    "bigru": custom.BiGruTextTower,
    "detector": custom.DetrRegionTower,
    "regions": custom.PrecomputedRegionTower,
}

FAMILY_NAMES: dict[type[Tower], str] = {tower_class: family for family, tower_class in TOWER_CLASSES.items()}

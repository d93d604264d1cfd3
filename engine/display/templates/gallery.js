"use strict";
const PAGE = 60;
const byId = (id) => document.getElementById(id);
const images = JSON.parse(byId("images").textContent);
const titles = [...byId("group").options].slice(1).map((option) => option.text);
const percent = (share) => (share === null ? "unscored" : `${(100 * share).toFixed(2)}%`);
let matching = [];

// Names go in as text, never as markup.
function add(parent, tag, text = "", style = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className: style }));
}

function enlarge(picture) {
  const room = 0.9 * Math.min(innerWidth / picture.naturalWidth, innerHeight / picture.naturalHeight);
  Object.assign(byId("zoom").firstChild, { src: picture.src, width: Math.max(1, Math.floor(room)) * picture.naturalWidth });
  byId("zoom").showModal();
}

function showMore() {
  const tiles = byId("tiles");
  for (const image of matching.slice(tiles.childElementCount, tiles.childElementCount + PAGE)) {
    const tile = add(tiles, "figure");
    const picture = Object.assign(add(tile, "img"), { src: image.address, alt: image.name, onclick: () => enlarge(picture) });
    const caption = add(tile, "figcaption");
    const verdict = image.no_signal ? "no signal" : image.success ? "top-1" : `top-1 is ${image.predicted}`;
    const preview = image.address.startsWith("data:image/jpeg") ? ", reduced preview" : "";
    add(caption, "b", image.name === String(image.target) ? `class ${image.name}` : `${image.target} ${image.name}`);
    add(caption, "span", `${percent(image.confidence)}, ${verdict}`, image.success ? "fooled" : "missed");
    add(caption, "span", `${titles[image.group]}, seed ${image.seed}, PCR ${percent(image.pcr)}${preview}`, "note");
  }
  byId("more").hidden = tiles.childElementCount >= matching.length;
}

function refresh() {
  const words = byId("search").value.trim().toLowerCase();
  const group = byId("group").value;
  const sign = byId("sort").value.startsWith("-") ? -1 : 1;
  const key = byId("sort").value.replace("-", "");
  const fits = (image) => (/^\d+$/.test(words) ? image.target === Number(words) : image.synonyms.toLowerCase().includes(words));
  matching = images.filter((image) => (group === "" || image.group === Number(group)) && fits(image));
  const names = new Intl.Collator(undefined, { numeric: true });
  const order = (a, b) => (key === "name" ? names.compare(a, b) : (a === null) - (b === null) || sign * (a - b));
  matching.sort((a, b) => order(a[key], b[key]));
  byId("count").value = `${matching.length.toLocaleString("en")} of ${images.length.toLocaleString("en")} images`;
  byId("tiles").replaceChildren();
  showMore();
}

const form = byId("search").form;
form.oninput = form.onchange = refresh;
form.onsubmit = (event) => event.preventDefault();
byId("more").onclick = showMore;
byId("zoom").onclick = () => byId("zoom").close();
refresh();

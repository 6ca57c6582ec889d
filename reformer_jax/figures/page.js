// Lights what the pointer or the keyboard is on. A notebook runs this once for each output.
(() => {
  const TARGETS = "[data-word], [data-box], [data-relation]";
  const NAMED = 4; // How many of the most attended regions get a tag.
  const AMBER = "#ffc21a", INK = "#1b2330";

  function draw(parent, tag, attributes) {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    return parent.appendChild(element);
  }

  const place = ([x, y, width, height]) => ({ x, y, width, height });
  const percent = (thousandths) => `${Math.round(thousandths / 10)}%`;
  const overlap = (a, b) =>
    a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;

  class Figure {
    constructor(root) {
      this.root = root;
      this.scene = JSON.parse(root.dataset.scene);
      this.picture = root.querySelector(".rj-picture");
      [this.veil, this.marks, this.reading] = [".rj-veil", ".rj-marks", ".rj-reading"].map((name) =>
        root.querySelector(name),
      );
      this.held = null;
      const target = (event) => event.target.closest(TARGETS);
      const hold = (element) => {
        this.held = element === this.held ? null : element;
        this.show(this.held);
      };
      root.addEventListener("pointerover", (event) => this.show(target(event) ?? this.held));
      root.addEventListener("focusin", (event) => this.show(target(event) ?? this.held));
      root.addEventListener("pointerleave", () => this.show(this.held));
      root.addEventListener("focusout", () => this.show(this.held));
      root.addEventListener("click", (event) => hold(target(event)));
      root.addEventListener("keydown", (event) => {
        if (event.key === "Escape") hold(null);
        if (["Enter", " "].includes(event.key) && target(event)) {
          event.preventDefault();
          hold(target(event));
        }
      });
    }

    show(element) {
      this.root.querySelectorAll(".rj-lit").forEach((lit) => lit.classList.remove("rj-lit"));
      for (const layer of [this.veil, this.marks, this.reading]) layer.replaceChildren();
      this.tags = [];
      const { word, box, relation } = element?.dataset ?? {};
      this.root.classList.toggle("rj-active", Boolean(element));
      this.root.classList.toggle("rj-attending", Boolean(word ?? box));
      if (relation) this.showRelation(relation);
      if (box) this.showAttention(this.scene.names[box], this.scene.fromBoxes[box], Number(box));
      if (word) {
        this.light("word", word);
        this.showAttention(`“${element.textContent}”`, this.scene.fromWords[word] ?? []);
      }
    }

    light(kind, index, within = "") {
      for (const element of this.root.querySelectorAll(`${within} [data-${kind}="${index}"]`)) {
        element.classList.add("rj-lit");
      }
    }

    colour(box) {
      return this.picture.querySelector(`.rj-tag[data-box="${box}"] rect`)?.getAttribute("fill");
    }

    showRelation(index) {
      const [subject, object, sentence] = this.scene.relations[index];
      this.light("relation", index);
      this.reveal([subject, object].map((box) => [box, 1]));
      for (const box of [subject, object]) {
        this.light("box", box);
        if (!this.colour(box)) {
          this.outline(box, INK, 2.5);
          this.tag(box, this.scene.names[box], INK, "#fff");
        }
      }
      this.reading.textContent = sentence;
    }

    // As in figure 1 of the Object Relation Transformer paper: the more attended, the clearer a region is.
    showAttention(name, weights, source) {
      const { names, whole } = this.scene;
      const ranked = [...weights.keys()].filter((box) => weights[box] > 0);
      ranked.sort((a, b) => weights[b] - weights[a]);
      // To reveal the whole image would hide every difference within it.
      const parts = ranked.filter((box) => box !== whole);
      this.reveal(parts.map((box) => [box, weights[box] / weights[parts[0]]]));
      const named = ranked.slice(0, NAMED).filter((box) => weights[box] >= 0.15 * weights[ranked[0]]);
      const others = named.filter((box) => box !== source);
      const share = (box) => `${names[box]} · ${percent(weights[box] ?? 0)}`;
      for (const box of others) this.outline(box, AMBER, 1 + (3 * weights[box]) / weights[ranked[0]]);
      for (const box of others) this.light("box", box, ".rj-graph");
      if (source !== undefined) {
        this.light("box", source);
        this.outline(source, this.colour(source) ?? INK, 4);
        this.tag(source, share(source), this.colour(source) ?? INK, "#fff");
      }
      for (const box of others) this.tag(box, share(box), AMBER, INK);
      const list = ranked.slice(0, 6).map((box) => `${names[box]} (${percent(weights[box])})`);
      this.reading.textContent = `${name} attends to ${list.join(", ") || "nothing"}`;
    }

    // Shows each [box, level] as clearly as its level, from 0 to 1, and fades the rest.
    reveal(levels) {
      const all = { width: "100%", height: "100%" };
      const weakestFirst = levels.slice().sort((a, b) => a[1] - b[1]);
      const hasPhoto = this.picture.querySelector("image");
      const id = `rj-mask-${Math.random().toString(36).slice(2)}`;
      const layer = hasPhoto ? draw(this.veil, "mask", { id }) : this.veil;
      if (hasPhoto) draw(layer, "rect", { ...all, fill: "#fff" });
      for (const [box, level] of weakestFirst) {
        const fill = hasPhoto ? `hsl(0 0% ${100 - 100 * level}%)` : `hsl(45 100% ${100 - 22 * level}%)`;
        draw(layer, "rect", { ...place(this.scene.regions[box]), fill, "data-revealed": box });
      }
      if (hasPhoto) draw(this.veil, "rect", { ...all, fill: "#0d1117", opacity: 0.78, mask: `url(#${id})` });
    }

    outline(box, stroke, width) {
      draw(this.marks, "rect", { ...place(this.scene.regions[box]), fill: "none", stroke, "stroke-width": width });
    }

    tag(box, words, fill, ink) {
      const room = this.picture.viewBox.baseVal, region = place(this.scene.regions[box]);
      const patch = draw(this.marks, "rect", { rx: 3, fill });
      const text = draw(this.marks, "text", { fill: ink, "font-size": 14 });
      const letters = [...words];
      text.textContent = letters.length > 30 ? `${letters.slice(0, 20).join("")}…${letters.slice(-8).join("")}` : words;
      const width = text.getComputedTextLength() + 10, height = 20;
      const x = Math.max(0, Math.min(region.x - 1, room.width - width));
      const tops = [region.y - height, region.y, region.y + region.height - height, region.y + height];
      const spots = tops.map((y) => ({ x, y: Math.max(0, Math.min(y, room.height - height)), width, height }));
      const spot = spots.find((free) => !this.tags.some((taken) => overlap(free, taken))) ?? spots[0];
      this.tags.push(spot);
      for (const [name, value] of Object.entries(spot)) patch.setAttribute(name, value);
      text.setAttribute("x", spot.x + width / 2);
      text.setAttribute("y", spot.y + 15);
    }
  }

  for (const root of document.querySelectorAll(".rj-figure")) root.rjFigure ??= new Figure(root);
})();

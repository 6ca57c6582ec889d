// Lights what the pointer or the keyboard is on. A notebook runs this once for each output.
(() => {
  const TARGETS = "[data-word], [data-phrase], [data-box], [data-relation]";
  const NAMED = 4; // How many of the most attended regions get a tag.
  const TAG_TEXT = 14, LEAST_TEXT = 12.5; // In the picture's units, and on the screen.
  const STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity };
  const AMBER = "#ffc21a", INK = "#1b2330";

  function draw(parent, tag, attributes) {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    return parent.appendChild(element);
  }

  const place = ([x, y, width, height]) => ({ x, y, width, height });
  const percent = (thousandths) => `${Math.round(thousandths / 10)}%`;
  const clamp = (value, most) => Math.max(0, Math.min(value, most));
  const ranked = (weights) =>
    [...weights.keys()].filter((box) => weights[box] > 0).sort((a, b) => weights[b] - weights[a]);
  const overlap = (a, b) =>
    Math.max(0, Math.min(a.x + a.width, b.x + b.width) - Math.max(a.x, b.x)) *
    Math.max(0, Math.min(a.y + a.height, b.y + b.height) - Math.max(a.y, b.y));

  class Figure {
    constructor(root) {
      this.root = root;
      this.scene = JSON.parse(root.dataset.scene);
      this.picture = root.querySelector(".rj-picture");
      [this.veil, this.marks, this.reading] = [".rj-veil", ".rj-marks", ".rj-reading"].map((name) =>
        root.querySelector(name),
      );
      this.held = null;
      this.zoom = 1;
      this.buttons = this.all(".rj-lists button");
      this.makeTabStop(this.buttons[0]);
      const target = (event) => event.target.closest(TARGETS);
      root.addEventListener("pointerover", (event) => this.show(target(event) ?? this.held));
      root.addEventListener("pointerleave", () => this.show(this.held));
      root.addEventListener("focusout", () => this.show(this.held));
      root.addEventListener("click", (event) => this.hold(target(event)));
      root.addEventListener("focusin", (event) => {
        this.show(target(event) ?? this.held);
        if (this.buttons.includes(event.target)) this.makeTabStop(event.target);
        if (!event.target.matches(":focus-visible")) return;
        for (const part of [root, this.picture, event.target]) part.scrollIntoView({ block: "nearest" });
      });
      root.addEventListener("keydown", (event) => {
        const index = this.buttons.indexOf(event.target);
        if (index >= 0 && event.key in STEPS) {
          this.buttons[clamp(index + STEPS[event.key], this.buttons.length - 1)].focus();
        } else if (["Enter", " "].includes(event.key) && target(event)) this.hold(target(event));
        else return;
        event.preventDefault();
      });
      // A click on a node moves no focus, so the key may arrive anywhere.
      document.addEventListener("keydown", (event) => event.key === "Escape" && this.hold(null));
      new ResizeObserver(([{ contentRect }]) => this.fitTags(contentRect.width)).observe(this.picture);
    }

    all(selector) {
      return [...this.root.querySelectorAll(selector)];
    }

    // The lists are one stop for Tab, and the arrow keys move within them.
    makeTabStop(chosen) {
      for (const button of this.buttons) button.tabIndex = button === chosen ? 0 : -1;
    }

    hold(element) {
      this.held?.removeAttribute("aria-pressed");
      this.held = element === this.held ? null : element;
      this.held?.setAttribute("aria-pressed", true);
      this.show(this.held);
    }

    show(element) {
      for (const lit of this.all(".rj-lit, .rj-chosen")) lit.classList.remove("rj-lit", "rj-chosen");
      for (const layer of [this.veil, this.marks, this.reading]) layer.replaceChildren();
      this.taken = [];
      const { word, phrase, box, relation } = element?.dataset ?? {};
      this.root.classList.toggle("rj-active", Boolean(element));
      this.root.classList.toggle("rj-attending", Boolean(box ?? (word && !phrase)));
      if (relation) this.showRelation(relation);
      else if (box) this.showBox(Number(box));
      else if (phrase) this.showPhrase(phrase, word);
      else if (word) this.showWord(word);
    }

    light(kind, index, within = "") {
      for (const element of this.all(`${within} [data-${kind}="${index}"]`)) element.classList.add("rj-lit");
    }

    lightPhrasesOf(box) {
      this.scene.phrases.forEach(([, boxes], index) => boxes.includes(box) && this.light("phrase", index));
    }

    // The drawn edges of a box, and the nodes at their ends.
    lightEdgesOf(box) {
      for (const edge of this.all(".rj-graph [data-relation]")) {
        const ends = this.scene.relations[edge.dataset.relation].slice(0, 2);
        if (!ends.includes(box)) continue;
        edge.classList.add("rj-lit");
        for (const end of ends) this.light("box", end, ".rj-graph");
      }
    }

    colour(box) {
      return this.picture.querySelector(`.rj-tag[data-box="${box}"] rect`)?.getAttribute("fill");
    }

    showOnly(boxes) {
      this.reveal(boxes.map((box) => [box, 1]));
      for (const box of boxes) {
        this.light("box", box);
        if (this.colour(box)) continue;
        this.outline(box, INK, 2.5);
        this.tag(box, this.scene.names[box], INK, "#fff");
      }
    }

    showRelation(index) {
      const [subject, object, sentence] = this.scene.relations[index];
      for (const each of this.all(`[data-relation="${index}"]`)) each.classList.add("rj-lit", "rj-chosen");
      this.showOnly([subject, object]);
      for (const box of [subject, object]) this.lightPhrasesOf(box);
      this.reading.textContent = sentence;
    }

    showPhrase(index, word) {
      const [text, boxes] = this.scene.phrases[index];
      this.light("phrase", index);
      this.showOnly(boxes);
      for (const box of boxes) this.lightEdgesOf(box);
      const link = `“${text}” is ${boxes.map((box) => this.scene.names[box]).join(", ")}`;
      this.reading.textContent = word ? `${link}. ${this.wordReading(word)}` : link;
    }

    showWord(word) {
      this.light("word", word);
      for (const box of this.showAttention(this.scene.fromWords[word] ?? [])) this.light("box", box, ".rj-graph");
      this.reading.textContent = this.wordReading(word);
    }

    showBox(box) {
      this.light("box", box);
      this.lightPhrasesOf(box);
      this.lightEdgesOf(box);
      this.showAttention(this.scene.fromBoxes[box] ?? [], box);
      this.reading.textContent = this.attentionReading(this.scene.names[box], this.scene.fromBoxes[box]);
    }

    wordReading(word) {
      return this.attentionReading(`“${this.scene.words[word]}”`, this.scene.fromWords[word]);
    }

    // What no box gets went to the model's views of the picture.
    attentionReading(name, weights) {
      if (!weights) return `${name} attends to nothing`;
      const shares = ranked(weights).slice(0, NAMED).map((box) => [this.scene.names[box], weights[box]]);
      const rest = 1000 - weights.reduce((sum, weight) => sum + weight, 0);
      if (rest >= 20) shares.push(["the picture as a whole", rest]);
      shares.sort((a, b) => b[1] - a[1]);
      return `${name} attends to ${shares.map(([what, share]) => `${what} (${percent(share)})`).join(", ")}`;
    }

    // As in figure 1 of the Object Relation Transformer paper: the more attended, the clearer a region is.
    showAttention(weights, source) {
      const order = ranked(weights), most = weights[order[0]];
      // To reveal the whole image would hide every difference within it.
      const parts = order.filter((box) => box !== this.scene.whole);
      this.reveal(parts.map((box) => [box, weights[box] / weights[parts[0]]]));
      const others = order.slice(0, NAMED).filter((box) => box !== source && weights[box] >= 0.15 * most);
      const share = (box) => `${this.scene.names[box]} · ${percent(weights[box] ?? 0)}`;
      for (const box of others) this.outline(box, AMBER, 1 + (3 * weights[box]) / most);
      if (source !== undefined) {
        this.outline(source, this.colour(source) ?? INK, 4);
        this.tag(source, share(source), this.colour(source) ?? INK, "#fff");
      }
      for (const box of others) this.tag(box, share(box), AMBER, INK);
      return others;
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
      const group = draw(this.marks, "g", {}), letters = [...words];
      const patch = draw(group, "rect", { x: 0, y: 0, height: 20, rx: 3, fill });
      const text = draw(group, "text", { x: 5, y: 15, fill: ink, "font-size": TAG_TEXT });
      text.textContent = letters.length > 30 ? `${letters.slice(0, 20).join("")}…${letters.slice(-8).join("")}` : words;
      patch.setAttribute("width", text.getComputedTextLength() + 10);
      this.pin(group, box, this.taken);
    }

    // A narrow picture has its tags enlarged, and so placed anew.
    fitTags(shownWidth) {
      if (!shownWidth) return;
      this.zoom = Math.max(1, ((LEAST_TEXT / TAG_TEXT) * this.picture.viewBox.baseVal.width) / shownWidth);
      const taken = [];
      for (const tag of this.all(".rj-tag").reverse()) {
        if (this.zoom > 1) this.pin(tag, tag.dataset.box, taken);
        else tag.removeAttribute("transform");
      }
    }

    // Moves a tag to the corner of its box where it hides the least of those `taken`.
    pin(tag, box, taken) {
      const room = this.picture.viewBox.baseVal, region = place(this.scene.regions[box]);
      const [x, y, wide, high] = ["x", "y", "width", "height"].map((name) => tag.firstChild.getAttribute(name));
      const width = wide * this.zoom, height = high * this.zoom, bottom = region.y + region.height;
      const tops = [region.y - height, region.y, bottom, bottom - height, region.y + height, bottom + height];
      const spots = tops.flatMap((top) =>
        [region.x - 1, region.x + region.width + 1 - width].map((left) => {
          return { x: clamp(left, room.width - width), y: clamp(top, room.height - height), width, height };
        }),
      );
      const harm = (spot) => taken.reduce((sum, other) => sum + overlap(spot, other), 0);
      const best = spots.reduce((a, b) => (harm(b) < harm(a) ? b : a));
      taken.push(best);
      tag.setAttribute("transform", `translate(${best.x} ${best.y}) scale(${this.zoom}) translate(${-x} ${-y})`);
    }
  }

  for (const root of document.querySelectorAll(".rj-figure")) root.rjFigure ??= new Figure(root);
})();

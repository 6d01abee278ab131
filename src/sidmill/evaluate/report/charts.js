// A chart names the point that the pointer is nearest, or that the arrow keys have come to.

for (const plot of document.querySelectorAll(".plot")) {
  const marks = JSON.parse(plot.dataset.points); // [x, y, words], with places in percent
  const [readout, marker] = [plot.parentNode.querySelector(".readout"), plot.querySelector(".marker")];
  const resting = Number(plot.ariaValueNow);
  const pick = (wanted) => {
    const n = Math.min(Math.max(wanted, 0), marks.length - 1);
    Object.assign(plot, { ariaValueNow: n, ariaValueText: marks[n][2] });
    readout.textContent = marks[n][2];
    marker.setAttribute("cx", `${marks[n][0]}%`);
    marker.setAttribute("cy", `${marks[n][1]}%`);
  };
  const point = (event) => {
    const box = plot.getBoundingClientRect();
    const distances = marks.map(([x]) => Math.abs(x - (100 * (event.clientX - box.left)) / box.width));
    pick(distances.indexOf(Math.min(...distances)));
  };
  plot.addEventListener("pointerdown", point);
  plot.addEventListener("pointermove", point);
  plot.addEventListener("pointerleave", (event) => event.pointerType === "touch" || pick(resting));
  plot.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1, PageDown: -10, PageUp: 10, Home: -Infinity, End: Infinity }[event.key];
    if (!step || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    pick(Number(plot.ariaValueNow) + step);
  });
}

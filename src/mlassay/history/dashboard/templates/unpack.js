// Unpacking the page's parts. This script stands before the data, so that Plotly loads while that is read.

async function unpack(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

// Loading the library is the slowest step. Chromium compiles a script on another thread if it comes
// from a URL, and compiles all its functions there if it starts with `allFunctionsCalledOnLoad`.
const plotlyLoaded = unpack("plotly").then((source) => {
  const library = new Blob(["//# allFunctionsCalledOnLoad\n", source], { type: "text/javascript;charset=utf-8" });
  const script = document.head.appendChild(document.createElement("script"));
  return new Promise((onload, onerror) => Object.assign(script, { onload, onerror, src: URL.createObjectURL(library) }));
});

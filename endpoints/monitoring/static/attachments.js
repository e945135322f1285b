// The images that go with the chat's next message. They are chosen, pasted or dropped.

import { byId, element } from "./dom.js";

export function thumbnail({ name, url }) {
  return Object.assign(element("img", "thumbnail"), { src: url, alt: name });
}

function readFile(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, url: reader.result });
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
}

export function attachments(showError) {
  const [list, picker, box] = [byId("chat-images"), byId("chat-files"), byId("chat-text")];
  let images = [];

  function show(shown) {
    images = shown;
    list.replaceChildren(...images.map(item));
    list.hidden = images.length === 0;
    box.required = images.length === 0;
  }

  function item(image) {
    const remove = Object.assign(element("button", "", "×"), { type: "button" });
    remove.setAttribute("aria-label", `Remove ${image.name}`);
    remove.addEventListener("click", () => {
      show(images.filter((other) => other !== image));
      box.focus();
    });
    return element("li", "", thumbnail(image), remove);
  }

  function add(files) {
    Promise.all([...files].map(readFile)).then((read) => show([...images, ...read]), showError);
  }

  function addFrom(event, transfer) {
    if (transfer.files.length === 0) return;
    event.preventDefault();
    add(transfer.files);
  }

  byId("chat-attach").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    add(picker.files);
    picker.value = "";
    box.focus();
  });
  box.addEventListener("paste", (event) => {
    // Word processors and spreadsheets copy a picture of the selection along with its text.
    const { types } = event.clipboardData;
    if (!(types.includes("text/plain") && types.includes("text/html"))) addFrom(event, event.clipboardData);
  });
  box.addEventListener("drop", (event) => addFrom(event, event.dataTransfer));
  return {
    take() {
      const taken = images;
      show([]);
      return taken;
    },
    putBack: (taken) => show([...taken, ...images]),
  };
}

// A browser starts no worker for a page that was opened from the disk, and the search is one.
// There its script runs in a hidden frame, which gives it globals of its own.
if (location.protocol === "file:") {
  window.Worker = class {
    constructor(address) {
      this.frame = document.createElement("iframe");
      this.frame.hidden = true;
      document.documentElement.append(this.frame);
      const scope = this.frame.contentWindow;
      scope.postMessage = (data) => this.onmessage?.({ data });
      const script = scope.document.createElement("script");
      script.src = new URL(address, location.href);
      this.loaded = new Promise((resolve) => { script.onload = () => resolve(scope); });
      script.onerror = (event) => this.onerror?.(event);
      scope.document.head.append(script);
    }

    postMessage(data) {
      this.loaded.then((scope) => scope.onmessage({ data: scope.structuredClone(data) }));
    }

    terminate() {
      this.frame.remove();
    }
  };
}

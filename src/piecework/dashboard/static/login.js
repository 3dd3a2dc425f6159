const form = document.getElementById("login");
form.elements.code.value = location.hash.slice(1);
history.replaceState(null, "", location.pathname);
form.submit();
